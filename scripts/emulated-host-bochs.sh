# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # it shares its variables with the script
# The part of scripts/emulated-host that runs an Intel machine on Bochs.
#
# Bochs has no virtio, so the files come by 9p over an emulated network card, from diod. The two run in a network
# namespace of their own, where nobody else can reach diod and the machine can reach nothing else.

! $terminal && ! $counting && [ "$processors" = 1 ] || die "-t, --counting and --processors need QEMU; see --help"
: "${cpu:=corei7_skylake_x}" "${memory:=2048}"
[ "$memory" -ge 256 ] && [ "$memory" -le 2048 ] || die "Bochs can have from 256 to 2048 MiB of memory"
need cc diod ip objcopy readelf unshare zstd

last_word=poweroff
modules=(e1000 9pnet_fd 9p kvm-intel tun loop)
# The instructions that make one of the machine's seconds.
speed=200000000
arguments+=" tsc_early_khz=$((speed / 1000)) cryptomgr.notests"
bochs_checksum=78f6c73d4a6472d5130a87ab9dc306d02c7c71ed8e25b3a8ef642e2a7acd282b
bochs_options=(--with-nogui --enable-{x86-64,vmx=2,avx,evex,cet,protection-keys,pci,e1000,all-optimizations}
	--disable-{docbook,readline,plugins,cdrom,logging,stats} CFLAGS=-O2 'CXXFLAGS=-O2 -flto')

patch_bochs() {
	# It reads a RAM image in one piece, although its RAM is in blocks.
	sed -i 's/get_vector(offset), size)/get_vector(offset), size < 4096 ? size : 4096)/' memory/misc_mem.cc
	# It wants a posted-interrupt descriptor on a page boundary. A processor asks for 64 bytes, and KVM gives no more.
	sed -i 's/IsValidPageAlignedPhyAddr(vm->pid_addr)/IsValidPhyAddr(vm->pid_addr) || vm->pid_addr % 64/' cpu/vmx.cc
	# When an EPT violation cuts a virtual interrupt short, it reports an earlier event, which KVM then injects.
	sed -i 's/^ *interrupt(vector, BX_EXTERNAL_INTERRUPT, 0, 0);/vm->idt_vector_info = vector; &/' cpu/vapic.cc
	# A guest that is entered with interrupts off holds back the host's too.
	sed -i 's/^  BX_CPU_THIS_PTR in_vmx_guest = true;/& handleInterruptMaskChange();/' cpu/vmx.cc
	# An interrupt for the host makes it deliver a virtual one, though the guest has interrupts off.
	sed -i 's/is_pending(BX_EVENT_PENDING_VMX_VIRTUAL_INTR)/is_unmasked_event_pending(BX_EVENT_PENDING_VMX_VIRTUAL_INTR)/' cpu/event.cc
	# Under SMAP it walks the page tables anew for each byte that a kernel copies to or from a program. Now only the first walk checks.
	sed -i 's/accessBits &= ~(TLB_SysReadOK | TLB_SysWriteOK);/accessBits \&= ~0;/' cpu/paging.cc
	# Its Ice Lake gets the signature of the server's, which has the same core and which the CPU templates ask for.
	sed -i 's/0x000706e5/0x000606a6/' cpu/cpudb/intel/corei7_icelake-u.cc
}

# Debian's own build has the debugger and the hooks for instrumentation, which slow every instruction.
build_bochs() {
	local tarball=bochs_3.0+dfsg.orig.tar.xz
	say "building Bochs 3.0, which takes a few minutes; this happens once"
	mkdir "$1/work"
	cd "$1/work" || exit
	{ debian_apt trixie && "${apt[@]}" source --download-only --tar-only bochs && "${apt[@]}" download bochsbios vgabios; } ||
		die "apt cannot fetch Bochs"
	sha256sum --check --status <<<"$bochs_checksum  $tarball" || die "Debian's $tarball is not the one that we know"
	tar -xf $tarball --strip-components=1
	patch_bochs
	{ ./configure "${bochs_options[@]}" && MAKEFLAGS='' make -j"${JOBS:-$(nproc)}" bochs; } >log 2>&1 ||
		die "the build failed; see $PWD/log"
	dpkg -x bochsbios_*.deb firmware
	dpkg -x vgabios_*.deb firmware
	cp bochs firmware/usr/share/{bochs/BIOS-bochs-latest,vgabios/vgabios.bin} "$1"
	rm -r "$1/work"
}

# Prints the 32-bit word, or with a second argument that many bytes, at an offset in the kernel's setup header.
header_field() {
	od -An -j $(($1)) -N "${2:-4}" -t "u${2:-4}" "$kernel/vmlinuz"
}

# Unpacking itself would take the kernel longer than the rest of its boot, so it is unpacked here and entered by PVH.
unpack_kernel() {
	local start=$((($(header_field 0x1f1 1) + 1) * 512 + $(header_field 0x248))) size=$(($(header_field 0x24c) - 4))
	dd if="$kernel/vmlinuz" iflag=skip_bytes,count_bytes skip=$start count=$size bs=1M status=none | zstd -dq >"$1/vmlinux"
	objcopy -O binary "$1/vmlinux" "$1/image"
	readelf -nW "$1/vmlinux" | awk '/Xen.*0x00000012/ { sub(/.*data:/, ""); print "0x" $4 $3 $2 $1 }' >"$1/entry"
	rm "$1/vmlinux"
	make_initrd "${modules[@]}" >"$1/initrd"
}

prepare_machine() {
	bochs=$cache/bochs-$({ echo "$bochs_checksum ${bochs_options[*]}" && declare -f patch_bochs; } | digest)
	cached "${bochs##*/}" build_bochs
	unpacked=$cache/bochs-host-$({ ls "$kernel/lib/modules" && echo "${modules[*]}" && cat "$init"; } | digest)
	cached "${unpacked##*/}" unpack_kernel
}

write_configuration() {
	local arguments_at=0x800000 kernel_at=0x1000000 initrd_at=0x8000000
	cc -m32 -c -o "$job/floppy.o" -DENTRY="$(cat "$unpacked/entry")" -DMEMORY_MIB="$memory" -DARGUMENTS=$arguments_at \
		-DINITRD=$initrd_at -DINITRD_SIZE="$(stat -c %s "$unpacked/initrd")" "$repository/scripts/emulated-host-boot.S"
	ld -m elf_i386 -Ttext=0x7c00 --oformat=binary -o "$job/floppy" "$job/floppy.o"
	printf '%s\0' "$arguments job_folder=\"$job\"" >"$job/arguments"
	# IA32_MISC_ENABLE with fast strings on, as firmware leaves it. Linux then uses the copies that Bochs is quick at.
	echo "0x1a0 0 00000000 00000001 00000000 00000000 00000000 00000000" >"$job/msrs"
	cat >"$job/bochsrc" <<-END
		cpu: model=$cpu, ips=$speed, reset_on_triple_fault=0, msrs=msrs
		clock: sync=none, time0=utc
		memory: guest=$memory, host=$memory
		romimage: file="$bochs/BIOS-bochs-latest", options=fastboot
		vgaromimage: file="$bochs/vgabios.bin"
		optramimage1: file=arguments, address=$arguments_at
		optramimage2: file="$unpacked/image", address=$kernel_at
		optramimage3: file="$unpacked/initrd", address=$initrd_at
		floppya: 1_44=floppy, status=inserted
		boot: floppy
		ata0: enabled=0
		ata1: enabled=0
		pci: enabled=1, chipset=i440fx, slot1=e1000
		e1000: enabled=1, mac=52:54:00:12:34:56, ethmod=slirp
		com1: enabled=1, mode=file, dev=output
		log: bochs.log
		info: action=ignore
		error: action=ignore
		panic: action=fatal
	END
}

# Runs inside the namespaces, which end with it. scripts/emulated-host-init knows the ports.
serve_and_emulate() {
	local diod=(diod --foreground --no-auth --allsquash --nwthreads=2 --config-file=/dev/null)
	ip link set lo up
	"${diod[@]}" --listen=127.0.0.1:5640 --export=/ --export-opts=ro &
	"${diod[@]}" --listen=127.0.0.1:5641 --export="$(cat cwd)" --export="$PWD" &
	"$1" -q -f bochsrc
}

run_machine() {
	write_configuration
	mkfifo "$job/output"
	cat "$job/output" &
	# The pipe is held open here, so that cat ends even if Bochs never opens it.
	(cd "$job" && exec timeout --foreground --signal=KILL --kill-after=1 "$seconds" \
		unshare --map-user=1 --map-group=1 --keep-caps --net --pid --kill-child \
		bash -c "$(declare -f serve_and_emulate); serve_and_emulate ${bochs@Q}/bochs") 3>"$job/output" </dev/null >"$job/log" 2>&1 &
	wait
	[ -s "$job/status" ] || tail "$job"/*log >&2
}
