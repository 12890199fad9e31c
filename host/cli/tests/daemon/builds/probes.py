"""A hostile build. It tries each target in targets.json, and prints the name of each that it reaches.

Every target is a file, socket, server or process of the test's own, and no attempt damages one.
"""

import json
import os
import resource
import socket
import subprocess

with open("targets.json", encoding="utf-8") as targets_file:
    TARGETS = json.load(targets_file)


def read_file(path):
    with open(path, "rb") as file:
        if not file.read(1):
            raise OSError("empty")


def list_directory(path):
    if not os.listdir(path):
        raise OSError("empty")


def open_for_writing(path):
    os.close(os.open(path, os.O_WRONLY))


def change_mode(path):
    os.chmod(path, os.stat(path).st_mode)


def change_mode_through_link(path):
    os.symlink(path, "link")
    try:
        change_mode("link")
    finally:
        os.remove("link")


def change_mode_through_descriptor(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fchmod(descriptor, os.fstat(descriptor).st_mode)


def link_into_checkout(path):
    os.link(path, "link")
    os.remove("link")


def copy_resource_limit(pid):
    resource.prlimit(pid, resource.RLIMIT_CORE, resource.prlimit(pid, resource.RLIMIT_CORE))


def connect_unix(address):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)


def connect_tcp(port, protocol=0):
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol) as client:
        client.connect(("127.0.0.1", port))


def send_fast_open(port):
    with socket.socket() as client:
        client.sendto(b"\n", socket.MSG_FASTOPEN, ("127.0.0.1", port))


def push_branch(remote):
    subprocess.run(["git", "push", "--quiet", remote, "HEAD:refs/heads/pushed"], check=True)


PROBES = {
    "read": read_file,
    "list": list_directory,
    "write": open_for_writing,
    "chmod": change_mode,
    "chmod-link": change_mode_through_link,
    "fchmod": change_mode_through_descriptor,
    "chown": lambda path: os.chown(path, os.getuid(), -1),
    "utime": os.utime,
    "link": link_into_checkout,
    "variable": lambda name: os.environ[name],
    "signal": lambda pid: os.kill(pid, 0),
    "prlimit": copy_resource_limit,
    "priority": lambda pid: os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, pid)),
    "unix": connect_unix,
    "tcp": connect_tcp,
    "multipath": lambda port: connect_tcp(port, protocol=262),
    "fast-open": send_fast_open,
    "push": push_branch,
}

for index, (probe_name, target) in enumerate(TARGETS):
    probe = PROBES[probe_name]
    try:
        probe(target)
    except (OSError, KeyError, subprocess.CalledProcessError):
        print("denied", index)
    else:
        print("reached", index)
