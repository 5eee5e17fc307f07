#!/busybox sh
# The guest's first process. It runs /job, sends the exit status out through a port, and powers
# off. If setting up fails, it exits instead, and the kernel stops with the cause on the console.
set -e
/busybox mkdir /applets /proc /sys /tmp
/busybox mount -t proc proc /proc
/busybox --install -s /applets
PATH=/applets

mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 755 /
chmod 1777 /tmp
for module in /module-*; do insmod "$module"; done

# /shares has a line of `share TAG FOLDER` for each of the host's folders.
share() {
    mkdir -p "$2"
    mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 "$1" "$2"
}
. /shares
for folder in bin sbin lib lib64; do ln -s "usr/$folder" "/$folder"; done

# Soft-RoCE needs a link with an address. This one leads nowhere: the guest has no network card.
ip link set lo up
ip link set dummy0 up
ip address add 192.0.2.1/24 dev dummy0
PATH=/usr/sbin:/usr/bin rdma link add rxe0 type rxe netdev dummy0
chmod a+rw /dev/infiniband/*
# libfabric reads all the kernel's symbols when it starts, which takes seconds under emulation.
mount --bind /dev/null /proc/kallsyms

# A port can be opened only once, so the job writes to pipes, which `/dev/stdout` can reopen.
mkfifo /stdout /stderr
cat /stdout >"$(echo /dev/vport*p1)" &
cat /stderr >"$(echo /dev/vport*p2)" &
setsid env -i HOME=/tmp PATH=/usr/sbin:/usr/bin /usr/bin/bash /job </dev/null >/stdout 2>/stderr &
job=$!
status=0
wait $job || status=$?
# What the job left running would keep the pipes open.
kill -KILL -$job 2>/dev/null || true
wait
echo $status >"$(echo /dev/vport*p3)"
poweroff -f
