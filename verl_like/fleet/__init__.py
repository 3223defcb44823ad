"""The one owner of generation: engine replicas, remote servers, request routing and weight sync."""
