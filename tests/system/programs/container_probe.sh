#!/bin/sh
# Prints what a process finds around it, one "key: value" to a line. It needs only BusyBox.

show() {
	key=$1
	shift
	echo "$key: $("$@" 2>/dev/null | tr '\n\t' '  ' | tr -s ' ' | sed 's/ $//')"
}

can() {
	if (eval "$2") 2>/dev/null; then echo "$1: yes"; else echo "$1: no"; fi
}

show id id
show groups sed -n 's/^Groups:.//p' /proc/self/status
show directory pwd
show umask umask
for name in $(env | sed -n 's/=.*//p' | sort); do
	show "variable $name" sh -c "echo \"\$$name\" | sed 's/$(hostname)/NAME/'"
done
can "process 1" "[ $$ = 1 ]"
for field in SigBlk SigIgn CapEff CapBnd NoNewPrivs Seccomp; do
	show "status $field" sed -n "s/^$field:.//p" /proc/self/status
done
show oom_score_adj cat /proc/self/oom_score_adj
sed -n 's/^Max \(.\{21\}\)\(.\{42\}\).*/limit \1:\2/p' /proc/self/limits | tr -s ' ' | sed 's/ :/: /; s/ $//'
for name in net/ipv4/ip_unprivileged_port_start net/ipv4/ping_group_range net/core/somaxconn kernel/pid_max \
	vm/max_map_count vm/mmap_min_addr fs/nr_open fs/inotify/max_user_instances; do
	show "sysctl $name" cat /proc/sys/$name
done
for name in localhost ip6-localhost "$(hostname)"; do
	can "hosts has $(echo "$name" | sed "s/$(hostname)/NAME/")" "grep -qw $name /etc/hosts"
done
can "hostname file" "[ $(cat /etc/hostname) = $(hostname) ]"
can "resolv.conf" "[ -f /etc/resolv.conf ]"
can "mtab" "grep -q proc /etc/mtab"
for path in / /tmp /run /run/service /dev/shm /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx; do
	show "file $path" stat -Lc '%A %u:%g' $path
done
for path in /tmp /run /dev/shm /dev/mqueue /dev/pts /proc /sys; do
	show "mount $path" awk "\$2 == \"$path\" { type = \$3 } END { print type }" /proc/mounts
done
can "one device" "[ $(stat -c %d /bin/busybox) = $(stat -c %d /) ]"
can "write /tmp" ": >/tmp/probe"
can "open stdin" ": </dev/stdin"
can "open stdout" ": >>/dev/stdout"
can "open stderr" ": >>/dev/stderr"
can "terminal" "[ -t 0 ]"
show descriptors ls /proc/self/fd
can "listen on 80" "httpd -p 127.0.0.1:80 && killall httpd"
show loopback cat /sys/class/net/lo/flags
