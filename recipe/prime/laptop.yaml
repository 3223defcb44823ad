defaults: [quickstart, _self_]
algorithm:
  name: prime
# Four samples, as in the paper: a group with one correct response then passes the accuracy filter.
rollout:
  n: 4
trainer:
  experiment_name: prime_laptop
