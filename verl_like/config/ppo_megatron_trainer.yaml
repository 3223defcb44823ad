# The other roles take the actor's strategy.
actor:
  strategy: megatron
