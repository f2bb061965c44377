# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # it shares its variables with the script
# The part of scripts/emulated-host that runs an AMD machine on QEMU.

last_word=reboot
modules=(qemu_fw_cfg virtio_pci virtio_blk 9pnet_virtio 9p kvm-amd tun veth loop ext4 xfs crc32c_generic overlay
	nft_nat nft_masq nft_chain_nat nft_ct)
# No ERMS: QEMU copies and clears a byte at a time when it is used, which takes seconds where a guest has run before.
# No FSRM either, since memmove in Linux before 6.4 goes wrong with only that one.
hardware=(-accel tcg -M q35 -cpu "${cpu:-max},svm=on,npt=on,la57=off,erms=off,fsrm=off,check=off" -smp "$processors" -m "${memory:-4096}")
if $counting; then
	hardware+=(-icount shift=0)
else
	# Its TSC is this machine's, whose rate in MHz is half the BogoMIPS. While this machine is busy, the kernel's own
	# measurement can be wrong many times over, and the saved machine would keep that clock for good.
	arguments+=" tsc_early_khz=$(awk '/^bogomips/ { printf "%.0f000", $3 / 2; exit }' /proc/cpuinfo)"
fi

# With its libraries, down to the C library, so that it runs on Debian 12 too.
fetch_qemu_10() {
	local package
	say "fetching QEMU 10 from Debian trixie; this happens once"
	mkdir "$1/work"
	cd "$1/work" || exit
	{ debian_apt trixie && "${apt[@]}" install --download-only --no-install-recommends qemu-system-x86 >/dev/null; } ||
		die "apt cannot fetch qemu-system-x86"
	for package in archives/{lib,qemu,seabios,zlib}*.deb; do
		dpkg -x "$package" ..
	done
	rm -r "$1/work"
}

# Faults in QEMU's emulation of SVM. Each is mended by a Perl substitution that changes one instruction.
# shellcheck disable=SC2016 # Perl expands $1
declare -A mend_for=(
	# Once it has injected an interrupt into a guest, helper_vmrun leaves the vector noted as an exception that is due.
	# When QEMU counts, the next timer delivers that again, even with interrupts off, and sooner or later the guest's
	# kernel deadlocks. This removes the store.
	[repeat]='s/\x89\xb3..\xff\xff(?=\xc7\x83..\0{6}\x48\xc7\x83..\0\0\xff{4}\xf6\x05.{5}\x0f\x85.{4}\xba\x01\0\0\0)/"\x90" x 6/gse'
	# Whichever processor loads its FPU's state, cpu_clear_ignne clears a bit in a word of the first one's, with no
	# lock. That word also says whether nested paging is on. So a guest runs on its host's memory, or is given its
	# host's registers and stalls. The bit serves only DOS, and this leaves it alone.
	[fpu]='s/\x81\xa0..\0\0\x7f\xff{3}(?=\x48\x83\xc4\x08)/"\x90" x 10/gse'
	# helper_vmrun notes a virtual interrupt with no lock, and so can wipe out a real one that another thread has just
	# noted. This makes it a locked OR of one byte.
	[wipe]='s/\x81\x8b(..\xff\xff)\0\x01\0\0/"\xf0\x80\x8b" . pack("l", unpack("l", $1) + 1) . "\x01\x90\x90"/gse'
)

# mend_qemu EXECUTABLE SUBSTITUTIONS FOLDER
mend_qemu() {
	mkdir "$3/bin"
	ln -s "${1%/bin/*}"/{lib,share} "$3"
	perl -0777 -pe "$2" "$1" >"$3/bin/qemu-system-x86_64" || die "cannot mend $1; see mend_for, which knows Debian's QEMU 7.2 and 10.0"
	chmod +x "$3/bin/qemu-system-x86_64"
}

# use_mended EXECUTABLE FAULT...: adds to the array `qemu` a copy of the executable without these faults.
use_mended() {
	local fault substitutions='' name
	for fault in "${@:2}"; do substitutions+="${mend_for[$fault]} == 1 or die qq(no single place has the fault $fault\\n);"; done
	name=qemu-mended-$({ stat -c '%n %s %Y' "$1" && echo "$substitutions"; } | digest)
	cached "$name" mend_qemu "$1" "$substitutions"
	qemu+=("$cache/$name/bin/qemu-system-x86_64")
}

# With two processors and Linux guests, QEMU 7.2 crashes the kernel (threaded) or stalls the guests (round-robin).
choose_qemu() {
	local root=$cache/qemu-10/usr libraries=$cache/qemu-10/usr/lib/x86_64-linux-gnu system
	if [ "$processors" = 1 ]; then
		need qemu-system-x86_64
		system=$(realpath "$(command -v qemu-system-x86_64)") qemu=()
		if $counting; then use_mended "$system" repeat; else qemu=(qemu-system-x86_64); fi
	else
		cached qemu-10 fetch_qemu_10
		qemu=(env "QEMU_MODULE_DIR=$libraries/qemu" "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries")
		use_mended "$root/bin/qemu-system-x86_64" repeat fpu wipe
		qemu+=(-L "$root/share/qemu" -L "$root/share/seabios")
	fi
}

# machine RESUMED SECONDS [QEMU_OPTION...]
machine() {
	local resumed=$1 seconds=$2 share=security_model=none,multidevs=remap
	shift 2
	truncate -s 8G "$job/disk"
	exec timeout --foreground "$seconds" "${qemu[@]}" "${hardware[@]}" -nodefaults -display none -no-reboot \
		-fw_cfg "name=opt/vmm/resumed,string=$resumed" \
		-kernel "$kernel/vmlinuz" -initrd "$saved/initrd" -append "$arguments" \
		-drive "file=$job/disk,format=raw,if=virtio,cache=unsafe,discard=unmap" \
		-virtfs "local,path=/,mount_tag=root,readonly=on,$share" \
		-virtfs "local,path=${PWD//,/,,},mount_tag=cwd,$share" \
		-virtfs "local,path=$job,mount_tag=job,$share" "$@"
}

# While a guest runs, QEMU 7.2 now and then drops the flag that says that an interrupt is waiting. If that was the
# timer's, no other is due and the machine stands still. Any new interrupt sets the flag again, so we type a key each
# second: XON, which the console swallows.
heartbeat() {
	while sleep 1 && printf '\021'; do :; done
}

# Booting takes a quarter of a minute and resuming a second, so the machine boots only once.
boot_and_save() {
	local saved=$1
	say "booting the machine and saving it; this happens once"
	make_initrd "${modules[@]}" >"$saved/initrd"
	{
		until grep -qs "ready to be saved" "$job/console" || [ -e "$job/ended" ]; do sleep 0.2; done
		echo "migrate_set_parameter max-bandwidth 10G"
		echo "migrate \"exec:cat >'$saved/state'\""
		# QEMU 10 can take the next command while it still saves the devices.
		until grep -qE "[Ss]tatus:\s+(completed|failed)" "$job/monitor" || [ -e "$job/ended" ]; do
			echo "info migrate"
			sleep 0.2
		done
		echo quit
	} | {
		(machine 0 600 -serial "file:$job/console" -monitor stdio >"$job/monitor") || true
		touch "$job/ended"
	}
	grep -qE "[Ss]tatus:\s+completed" "$job/monitor" ||
		die "the machine did not boot:" "$(tail "$job/console" "$job/monitor")"
}

prepare_machine() {
	choose_qemu
	qemu_version=$("${qemu[@]}" --version)
	saved=$cache/emulated-host-$({
		echo "$qemu_version"
		ls "$kernel/lib/modules"
		declare -f machine
		echo "${modules[*]} $arguments ${hardware[*]}"
		cat "$init"
	} | digest)
	cached "${saved##*/}" boot_and_save
}

run_machine() {
	local resume=(-chardev "stdio,id=console,signal=off" -serial chardev:console -incoming)
	# QEMU 7 cannot open the file itself, and later ones warn unless they do.
	if [[ $qemu_version == *"version 7."* ]]; then resume+=(fd:3); else resume+=(file:/dev/fd/3); fi
	if $terminal; then
		(machine 1 "${seconds:-0}" "${resume[@]}" 3<"$saved/state") || true
	else
		# Through a pipe, since QEMU makes its stdout non-blocking.
		mkfifo "$job/output"
		machine 1 "$seconds" "${resume[@]}" 3<"$saved/state" < <(exec 2>/dev/null && heartbeat) >"$job/output" &
		cat "$job/output" &
		wait
	fi
}
