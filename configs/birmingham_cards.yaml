# Purchase cards of Birmingham City Council (Open Government Licence): will a card go unused for 28 days?
output: runs/birmingham_cards
events:
  path: data/birmingham_cards/events.parquet
  user: CARD NUMBER
  time: TRANS DATE
  fields:
    ORIGINAL GROSS AMT: amount
    MERCHANT NAME: text
    TRANS VAT DESC: category
    TRANS CAC DESC 1: category
    TRANS CAC DESC 2: category
    TRANS CAC CODE 3: category
    Directorate: category
labels:
  path: data/birmingham_cards/labels.parquet
  use_features: all
  # features: data/birmingham_cards/features.parquet
