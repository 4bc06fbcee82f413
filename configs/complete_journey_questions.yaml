# The Complete Journey (84.51°): five questions about each household's next 28 days, from one pre-training.
output: runs/complete_journey_questions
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
questions:
  churn:
    horizon: 28d
    rule: {target: no_event, every: 28d, active_within: 56d}
  fuel:
    horizon: 28d
    rule: {target: any_event, every: 28d, active_within: 56d, where: {department: FUEL}}
  coupon:
    horizon: 28d
    rule: {target: any_event, every: 28d, active_within: 56d, where: {coupon_disc: {min: 0.01}}}
  items:
    horizon: 28d
    rule: {target: count, every: 28d, active_within: 56d}
  spend:
    horizon: 28d
    rule: {target: sum, field: sales_value, every: 28d, active_within: 56d}
