#!/usr/bin/env bash
# Runs a command as root in private mount, network, PID, IPC and host name namespaces. It cannot see the
# machine's interfaces, processes, cgroups or /run, its mounts are its own, and nothing that it starts outlives it.
set -euo pipefail

if [ "${1:-}" != --inside ]; then
    needs() {
        echo "These tests mount file systems, shape network links and start Slurm. They need $1." >&2
        exit 2
    }
    [ "$(id -u)" = 0 ] || needs "root: run \`sudo make test-root\`, best on a machine that you can spare"
    for name in unshare setpriv ip; do
        command -v "$name" >/dev/null || needs "the program $name, from util-linux or iproute2"
    done
    private=(unshare --mount --propagation private --net --pid --ipc --uts --mount-proc --kill-child)
    "${private[@]}" true || needs "the right to make namespaces, which a container has only if it is privileged"
    outer=$(readlink /proc/self/ns/{mnt,net,pid})
    exec setpriv --pdeathsig KILL "${private[@]}" "$0" --inside "$outer" "$@"
fi

outer=$2
shift 2
[ $$ = 1 ] || { echo "--inside is for this script's own use." >&2; exit 2; }
mount --no-mtab -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t sysfs -o ro sysfs /sys
mount --bind -o ro /proc/sys /proc/sys
ip link set lo up
echo "$outer" >/run/trainmark-outer-namespaces  # support.is_contained reads it

# No exec: this shell is process 1, and reaps the orphans.
"$@"
exit
