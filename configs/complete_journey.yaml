# The Complete Journey (84.51°): will a household's grocery spend halve over the next 28 days?
output: runs/complete_journey
events:
  path: data/complete_journey/events.parquet
  user: household_id
  time: transaction_timestamp
  fields:
    sales_value: amount
    retail_disc: amount
    coupon_disc: amount
    quantity: number
    store_id: category
    department: category
    brand: category
    product_category: category
labels:
  path: data/complete_journey/labels.parquet
  use_features: all
  # features: data/complete_journey/features.parquet
