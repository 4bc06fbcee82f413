# PhysioNet Challenge 2012 (Open Data Commons Attribution): will an intensive-care patient die in hospital?
output: runs/physionet2012
events:
  path: data/physionet2012/events.parquet
  user: RecordID
  time: time
  fields:
    Parameter: category
    Value: {type: number, per: Parameter}
labels:
  path: data/physionet2012/labels.parquet
  use_features: all
  # features: data/physionet2012/features.parquet
