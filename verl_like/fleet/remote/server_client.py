"""The HTTP client of one `verl-like serve`, and DNS discovery of servers."""

import asyncio
import json
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from verl_like.config.sections.inference import RemoteConfig, parse_host_port
from verl_like.fleet.base import WeightVersion
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rpc.http import ServiceError
from verl_like.rpc.local_token import find_token

MAX_SEEDS_PER_CALL = 256
CONSTRAINT_FAILED = 422  # The HTTP status of a response that could not be kept to its constraint.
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
            verify=_get_tls_context(),
            trust_env=False,  # A proxy is for the web, and these are a cluster's own.
        )

    async def info(self) -> dict[str, Any]:
        """The server's weight version, dtype and limits."""
        info = await self._request("GET", "/v1/weights")
        if not isinstance(info.get("max_length"), int):
            raise ServiceError("it is not a `verl-like serve`", 404)
        return info

    async def upload_part(self, update_id: str, part: int, file: Path) -> None:
        """Upload one safetensors file of a weight update."""
        headers = self._local_authorization() | {"Content-Length": str(file.stat().st_size)}
        await self._request("PUT", f"/v1/weights/{update_id}/{part}", content=_chunks(file), headers=headers)

    async def load_update(
        self,
        update_id: str,
        version: WeightVersion,
        probe_ids: Sequence[int],
        base: WeightVersion | None,
        num_parts: int | None,
    ) -> dict[str, Any]:
        """Have the server load the uploaded parts, which with a `base` are a delta. The reply has its probe."""
        # A server counts a null field as absent, even one that it does not know.
        body = {
            **version._asdict(),
            "probe_ids": list(probe_ids),
            "base": base and base._asdict(),
            "num_parts": num_parts,
        }
        return await self._request("POST", f"/v1/weights/{update_id}", json=body, headers=self._local_authorization())

    def _local_authorization(self) -> dict[str, str]:
        """The token of this user's own local server, read for each update, since a restarted server has a new one."""
        if self._has_token:
            return {}
        if not (token := find_token(self.url)):
            raise ServiceError("it is no server of yours on this machine. Give both sides one token", 401)
        return {"Authorization": f"Bearer {token}"}

    async def generate(self, version: WeightVersion, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Generate with these weights or newer ones of their owner. A weight update cuts the response short."""
        body = _build_generate_body(version, prompt_ids, params)
        return _read_generation(await self._request("POST", "/v1/generate", json=body))

    async def generate_group(
        self,
        version: WeightVersion,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        seeds: Sequence[int],
        on_reply: Callable[[int, Generation | ServiceError], None],
    ) -> None:
        """As `generate` for each seed, in one call. `on_reply` gets each one's index and outcome as it ends."""
        import httpx2

        body, unread = _build_generate_body(version, prompt_ids, params) | {"seeds": seeds}, b""
        try:
            async with self._client.stream("POST", "/v1/generate", json=body) as response:
                if response.status_code != 200:
                    raise _build_error(response.status_code, _parse_reply(await response.aread()))
                async for chunk in response.aiter_bytes():
                    *lines, unread = (unread + chunk).split(b"\n")
                    for line in map(_parse_reply, lines):
                        if "error" in line:
                            raise _build_error(response.status_code, line)
                        status, reply = line["status"], line["reply"]
                        on_reply(
                            line["index"], _read_generation(reply) if status == 200 else _build_error(status, reply)
                        )
        except httpx2.HTTPError as error:
            raise _describe_failure(error) from None

    async def _request(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        import httpx2

        try:
            response = await self._client.request(method, path, **options)
        except httpx2.HTTPError as error:
            raise _describe_failure(error) from None
        reply = _parse_reply(response.content)
        if response.status_code != 200 or "error" in reply:
            raise _build_error(response.status_code, reply)
        return reply

    async def close(self) -> None:
        """Close the connections."""
        await self._client.aclose()


def _build_generate_body(version: WeightVersion, prompt_ids: Sequence[int], params: SamplingParams) -> dict[str, Any]:
    settings = vars(params) | {"stop_ids": sorted(params.stop_ids)}
    del settings["is_only_turn"]
    settings["constraint"] = params.constraint and vars(params.constraint)
    for name in ("stop", "resumed_tokens", "min_p", "constraint"):  # A server of an older release refuses these.
        if not settings[name]:
            del settings[name]
    return {**version._asdict(), "prompt_ids": prompt_ids, **settings}


def _read_generation(reply: dict[str, Any]) -> Generation:
    names = ("token_ids", "log_probs", "finish_reason", "version", "drafted", "accepted")
    return Generation(**{name: reply[name] for name in names})


def _parse_reply(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {"error": {"message": content[:200].decode(errors="replace")}}


def _build_error(status: int, reply: dict[str, Any]) -> ServiceError:
    message = error.get("message") if isinstance(error := reply.get("error"), dict) else reply
    return ServiceError(f"it answered {status}: {message!s:.400}", status)


def _describe_failure(error: Exception) -> ServiceError:
    return ServiceError(f"{type(error).__name__}: {error}".removesuffix(": "))


@cache
def _get_tls_context() -> ssl.SSLContext:
    """Shared, since each upload has a client of its own, and reading the certificates is slow."""
    import httpx2

    return httpx2.create_ssl_context(trust_env=False)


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
