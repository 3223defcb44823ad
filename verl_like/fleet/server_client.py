"""The HTTP client of one `verl-like serve`, and DNS discovery of servers."""

import asyncio
import json
import socket
import uuid
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from verl_like.config.sections.inference import RemoteConfig, parse_host_port
from verl_like.fleet.base import WeightVersion
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rpc.http import ServiceError
from verl_like.rpc.local_token import find_token

_CHUNK_BYTES = 2**22


class ServerClient:
    """A client of one server. A failed call raises ServiceError, with no status if the server was unreachable."""

    def __init__(self, url: str, token: str, timeout: float) -> None:
        import httpx2

        self.url, self._has_token = url, bool(token)
        self._client = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx2.Timeout(None, connect=timeout),
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,  # A proxy is for the web, and these are a cluster's own.
        )

    async def info(self) -> dict[str, Any]:
        """The server's weight version, dtype and limits."""
        info = await self._request("GET", "/v1/weights")
        if not isinstance(info.get("max_length"), int):
            raise ServiceError("it is not a `verl-like serve`", 404)
        return info

    async def upload_weights(self, directory: Path, version: WeightVersion, probe_ids: Sequence[int]) -> dict[str, Any]:
        """Upload safetensors files and have the server load them. The reply has its log-probs of the probe."""
        update, headers = f"/v1/weights/{uuid.uuid4().hex}", self._local_authorization()
        for number, file in enumerate(sorted(directory.glob("*.safetensors"))):
            size = {"Content-Length": str(file.stat().st_size)}
            await self._request("PUT", f"{update}/{number}", content=_chunks(file), headers=headers | size)
        return await self._request(
            "POST", update, json={**version._asdict(), "probe_ids": list(probe_ids)}, headers=headers
        )

    def _local_authorization(self) -> dict[str, str]:
        """The token of this user's own local server, read for each update, since a restarted server has a new one."""
        if self._has_token:
            return {}
        if not (token := find_token(self.url)):
            raise ServiceError("it is no server of yours on this machine. Give both sides one token", 401)
        return {"Authorization": f"Bearer {token}"}

    async def generate(self, version: WeightVersion, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Generate with these weights or newer ones of their owner. A weight update cuts the response short."""
        settings = vars(params) | {"stop_ids": sorted(params.stop_ids)}
        reply = await self._request(
            "POST", "/v1/generate", json={**version._asdict(), "prompt_ids": prompt_ids, **settings}
        )
        names = ("token_ids", "log_probs", "finish_reason", "version", "drafted", "accepted")
        return Generation(**{name: reply[name] for name in names})

    async def _request(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        import httpx2

        try:
            response = await self._client.request(method, path, **options)
        except httpx2.HTTPError as error:
            raise ServiceError(f"{type(error).__name__}: {error}".removesuffix(": ")) from None
        try:
            reply = dict(json.loads(response.content))
        except (ValueError, TypeError):
            reply = {"error": {"message": response.text[:200]}}
        if response.status_code != 200 or "error" in reply:
            message = error_.get("message") if isinstance(error_ := reply.get("error"), dict) else reply
            raise ServiceError(f"it answered {response.status_code}: {message!s:.400}", response.status_code)
        return reply

    async def close(self) -> None:
        """Close the connections."""
        await self._client.aclose()


async def _chunks(file: Path) -> AsyncIterator[bytes]:
    with file.open("rb") as opened:
        while chunk := await asyncio.to_thread(opened.read, _CHUNK_BYTES):
            yield chunk


async def resolve_servers(config: RemoteConfig) -> set[str]:
    """The URLs that `dns_name` resolves to now. Raises OSError if the lookup fails."""
    name, port = parse_host_port(str(config.dns_name), "rollout.remote.dns_name")
    async with asyncio.timeout(config.timeout):
        addresses = await (_from_nameserver(name, config.nameserver) if config.nameserver else _from_system(name))
    # A server with an address of each kind would count twice.
    return {f"http://{each}:{port}" for each in addresses if ":" not in each} or {
        f"http://[{each}]:{port}" for each in addresses
    }


async def _from_system(name: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in await asyncio.get_running_loop().getaddrinfo(name, None)]
    except socket.gaierror as error:
        if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
            raise
        return []


async def _from_nameserver(name: str, nameserver: str) -> list[str]:
    import dns.asyncresolver

    resolver = dns.asyncresolver.Resolver(configure=False)
    address, resolver.port = parse_host_port(nameserver, "rollout.remote.nameserver", 53)
    resolver.nameservers = [address]
    try:
        return list((await resolver.resolve_name(name)).addresses())
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
        return []
    except dns.exception.DNSException as error:
        raise OSError(str(error)) from None
