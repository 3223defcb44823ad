"""The one owner of generation: engine replicas, remote servers, request routing and weight sync.

A request goes from `Fleet.generate` to a `Replica` and its `RolloutWorker`, or to a remote server.
"""

from verl_like.fleet.base import Fleet, WeightVersion
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.remote.fleet import RemoteFleet
from verl_like.fleet.replicas import ReplicaFleet

__all__ = ["Fleet", "RemoteFleet", "ReplicaFleet", "WeightProbe", "WeightVersion"]
