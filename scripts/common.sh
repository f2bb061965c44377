# shellcheck shell=bash
# shellcheck disable=SC2034 # the variables are used elsewhere
# Shared by the scripts in this folder.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/vmm
python_tools=$cache/python
PATH=$PATH:/usr/sbin:/sbin
# The machines that scripts/emulated-host offers. The first is its default.
beds=(amd amd-smp amd-6.1 amd-5.10 intel)

say() {
	echo "${0##*/}: $*" >&2
}

die() {
	say "$@"
	exit 1
}

# Prints the comment at the top of the running script.
usage() {
	sed -n '2,/^[^#]/s/^# \?//p' "$0"
}

need() {
	local program
	for program; do
		command -v "$program" >/dev/null || die "$program is not installed; scripts/setup installs or names its package"
	done
}

check_bed() {
	[[ " ${beds[*]} " == *" $1 "* ]] || die "there is no bed \"$1\"; there are: ${beds[*]}"
}

# Prints a short hash of stdin.
digest() {
	sha256sum | cut -c1-16
}

# cached NAME COMMAND...: makes sure that the folder $cache/NAME exists, by running COMMAND... FOLDER if it
# does not. It appears whole or not at all, and of several callers at once only one does the work.
cached() {
	local entry=$cache/$1
	shift
	[ ! -d "$entry" ] || return 0
	mkdir -p "$cache"
	(
		flock -n 9 || { say "waiting for another process to make $entry" && flock 9; }
		[ ! -d "$entry" ] || exit 0
		rm -rf "$entry.partial"
		mkdir "$entry.partial"
		"$@" "$entry.partial"
		mv "$entry.partial" "$entry"
	) 9>"$entry.lock"
}

# Prints what /dev/kvm is to this user: "hardware" (VT-x or AMD-V), "software" (such as PVM) or "none".
kvm_kind() {
	if [ ! -c /dev/kvm ] || ! { true <>/dev/kvm; } 2>/dev/null; then
		echo none
	elif [ -d /sys/module/kvm_intel ] || [ -d /sys/module/kvm_amd ] && grep -qwE 'vmx|svm' /proc/cpuinfo; then
		echo hardware
	else
		echo software
	fi
}

# Prints debian, ubuntu, fedora or arch, which stand for their relatives too; or else "other".
distribution() {
	local name
	# shellcheck source=/dev/null
	for name in $(. /etc/os-release && echo "${ID:-} ${ID_LIKE:-}"); do
		[[ $name != @(debian|ubuntu|fedora|arch) ]] || { echo "$name" && return; }
	done 2>/dev/null
	echo other
}

# configure FOLDER [OPTION...]: sets up a build folder, with Ninja unless it already has a generator.
configure() {
	local folder=$1
	shift
	need cmake ninja
	CMAKE_GENERATOR=Ninja cmake -S "$repository" -B "$folder" --log-level=WARNING "$@" >/dev/null
}

# configure_once FOLDER [OPTION...]: the same, unless that has succeeded before. A failure leaves a CMakeCache.txt too.
configure_once() {
	[[ -f $1/build.ninja || -f $1/Makefile ]] || configure "$@"
}

# compile FOLDER [OPTION...]: builds with $JOBS processes, and is silent unless that fails.
compile() {
	local log
	log=$(cmake --build "$@" --parallel "${JOBS:-$(nproc)}" 2>&1) ||
		{ grep -vE '^\[[0-9/% ]+\] ' <<<"$log" >&2; die "the build failed"; }
}

# For tests and benchmarks, which make namespaces, mounts and loop devices.
as_root() {
	if [ $EUID = 0 ]; then
		"$@"
	else
		sudo --preserve-env env "PATH=$PATH" PYTHONDONTWRITEBYTECODE=1 "$@"
	fi
}

debian_mirror() {
	[ "$(distribution)" = debian ] || { say "this step takes packages from Debian's mirror, and so needs Debian" && return 1; }
	# shellcheck disable=SC2016 # apt expands it
	apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
		{ say "apt knows no Debian mirror; run: sudo apt-get update" && return 1; }
}

# debian_apt RELEASE: fills the array `apt` with an apt-get for that release of Debian, at the mirror that this machine
# uses. Its lists and downloads go into the current folder, so it needs no root and leaves the system's apt as it is.
debian_apt() {
	local mirror type
	mirror=$(debian_mirror) || return
	mkdir -p none lists/partial archives/partial
	for type in deb deb-src; do
		echo "$type [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main"
	done >sources.list
	apt=(apt-get -qq -o Dir::Etc::sourcelist="$PWD/sources.list" -o Dir::Etc::sourceparts="$PWD/none"
		-o Dir::State::lists="$PWD/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD"
		-o Dir::Cache::archives="$PWD/archives" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)"
		-o Acquire::Languages=none)
	"${apt[@]}" update
}
