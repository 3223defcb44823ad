"""The seccomp filter of a sandboxed program, assembled as classic BPF.

It closes what namespaces leave open, and hands each new process or thread to the supervisor to allow or refuse.
"""

import errno
import struct
from functools import cache

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHES = (0xC000003E, 0xC00000B7)
# System call numbers, in the order of MACHINES. None means that the machine has no such call.
SYSCALLS: dict[str, tuple[int, int | None]] = {
    "add_key": (248, 217),
    "bpf": (321, 280),
    "chmod": (90, None),
    "clone": (56, 220),
    "fanotify_init": (300, 262),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fork": (57, None),
    "fsetxattr": (190, 7),
    "inotify_init": (253, None),
    "inotify_init1": (294, 26),
    "io_setup": (206, 0),
    "ioprio_set": (251, 30),
    "keyctl": (250, 219),
    "lsetxattr": (189, 6),
    "memfd_create": (319, 279),
    "mmap": (9, 222),
    "mq_open": (240, 180),
    "msgget": (68, 186),
    "perf_event_open": (298, 241),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "request_key": (249, 218),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "seccomp": (317, 277),
    "semget": (64, 190),
    "setns": (308, 268),
    "setpriority": (141, 140),
    "setsockopt": (54, 208),
    "setxattr": (188, 5),
    "shmget": (29, 194),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "syslog": (103, 116),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
    "vfork": (58, None),
    "vmsplice": (278, 75),
}
_REFUSED = (
    # Memory that belongs to no process, which the supervisor could not count.
    *("memfd_create", "shmget", "msgget", "semget", "mq_open", "vmsplice"),
    # The user's keys and quotas, and the kernel's log.
    *("add_key", "request_key", "keyctl", "inotify_init", "inotify_init1", "fanotify_init", "io_setup", "syslog"),
    # Other processes: the supervisor could be slowed down, and a test driver read.
    *("ptrace", "process_vm_readv", "process_vm_writev", "setpriority", "ioprio_set"),
    *("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"),
    # New namespaces, and parts of the kernel that no answer needs.
    *("unshare", "setns", "seccomp", "bpf", "perf_event_open", "userfaultfd"),
)
# From here on: clone3, io_uring, the new mount API and all of x32. The C library falls back to the older calls.
_FIRST_UNKNOWN_SYSCALL = 424

_LOAD, _AND, _RETURN = 0x20, 0x54, 0x06
_JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _JUMP_IF_ANY_BIT = 0x15, 0x35, 0x45
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16  # In struct seccomp_data.
_ALLOW, _ASK_SUPERVISOR, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_REFUSE = _FAIL_WITH | errno.EPERM
_CLONE_NEWUSER, _MAP_SHARED_ANONYMOUS, _AF_UNIX = 0x10000000, 0x21, 1

Instructions = list[bytes]


def get_syscall_number(name: str, machine: str) -> int | None:
    """Return a system call's number on one of MACHINES."""
    return SYSCALLS[name][MACHINES.index(machine)]


@cache
def build_filter(machine: str) -> bytes:
    """Return the filter for one of MACHINES, as an array of struct sock_filter."""
    unknown = _return(_FAIL_WITH | errno.ENOSYS)
    program = [
        _instruction(_LOAD, _ARCH_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _AUDIT_ARCHES[MACHINES.index(machine)], if_true=len(unknown)),
        *unknown,
        _instruction(_LOAD, _NUMBER_OFFSET),
        *_when(_JUMP_IF_AT_LEAST, _FIRST_UNKNOWN_SYSCALL, unknown),
    ]
    for name, rule in _build_rules().items():
        if (number := get_syscall_number(name, machine)) is not None:
            program += _when(_JUMP_IF_EQUAL, number, rule)
    return b"".join(program + _return(_ALLOW))


def _build_rules() -> dict[str, Instructions]:
    """Return the instructions for each system call that is not simply allowed. Every path in them returns."""
    allow, refuse, ask = _return(_ALLOW), _return(_REFUSE), _return(_ASK_SUPERVISOR)
    succeed = _return(_FAIL_WITH | 0)  # The call does nothing, and returns 0.
    shared_anonymous = [_load_argument(3), _instruction(_AND, _MAP_SHARED_ANONYMOUS)]
    # Some families, such as vsock, are outside the network namespace.
    unix_sockets_only = [_load_argument(0), *_when(_JUMP_IF_EQUAL, _AF_UNIX, allow), *refuse]
    return {
        **dict.fromkeys(_REFUSED, refuse),
        **dict.fromkeys(("fork", "vfork"), ask),
        "clone": [_load_argument(0), *_when(_JUMP_IF_ANY_BIT, _CLONE_NEWUSER, refuse), *ask],
        # Such pages stay allocated, and uncounted, while any part of the mapping is left.
        "mmap": [*shared_anonymous, *_when(_JUMP_IF_EQUAL, _MAP_SHARED_ANONYMOUS, refuse), *allow],
        **dict.fromkeys(("socket", "socketpair"), unix_sockets_only),
        "setsockopt": succeed,  # A socket's buffer then keeps the size for which the supervisor charges.
        "prlimit64": [_load_argument(0), *_when(_JUMP_IF_EQUAL, 0, allow), *refuse],  # On the caller itself only.
        # Root owns the machine's /dev/null, and needs no capability to change who may use it. A chmod that
        # failed would break copying a file.
        **dict.fromkeys(("chmod", "fchmod", "fchmodat"), succeed),
        **dict.fromkeys(("setxattr", "lsetxattr", "fsetxattr"), _return(_FAIL_WITH | errno.ENOTSUP)),
    }


def _instruction(operation: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, if_true, if_false, operand)


def _load_argument(index: int) -> bytes:
    """Load the low 32 bits of an argument of the system call."""
    return _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * index)


def _when(jump: int, operand: int, body: Instructions) -> Instructions:
    """Run `body` if the jump's test of the loaded value holds, and otherwise skip it."""
    return [_instruction(jump, operand, if_false=len(body)), *body]


def _return(action: int) -> Instructions:
    return [_instruction(_RETURN, action)]
