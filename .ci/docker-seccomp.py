"""Reads Podman's seccomp profile, and writes it without the calls that Docker's default denies."""

import errno
import json
import sys

DENIED_CALLS = {
    *("fsconfig", "fsmount", "fsopen", "fspick", "mount", "mount_setattr"),
    *("move_mount", "open_tree", "pivot_root", "umount", "umount2"),
    *("io_uring_enter", "io_uring_register", "io_uring_setup"),
    *("keyctl", "pidfd_getfd", "setns", "unshare"),
}
NAMESPACE_FLAGS = 0x7E020000

profile = json.load(sys.stdin)
for rule in profile["syscalls"]:
    rule["names"] = sorted(set(rule["names"]) - DENIED_CALLS - {"clone", "clone3"})
no_namespace = {"index": 0, "value": NAMESPACE_FLAGS, "op": "SCMP_CMP_MASKED_EQ"}
profile["syscalls"] += [
    {"names": sorted(DENIED_CALLS), "action": "SCMP_ACT_ERRNO"},
    {"names": ["clone"], "action": "SCMP_ACT_ALLOW", "args": [no_namespace]},
    {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
]
json.dump(profile, sys.stdout)
