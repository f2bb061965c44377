#include "cli/docker.h"

const struct advice docker_commands[] = {
	{ "pull", "use `vmm image pull`" },
	{ "images", "use `vmm image list`" },
	{ "rmi", "use `vmm image remove`" },
	{ "load import", "use `vmm image build`, or `vmm run --image docker-archive:FILE`" },
	{ "build", "vmm reads no Dockerfile; `vmm image build` converts an image or a directory" },
	{ "rm kill", "use `vmm stop`, which leaves nothing behind" },
	{ "create start restart", "use `vmm run --detach`" },
	{ "attach", "use `vmm logs --follow`, or `vmm exec` for a shell" },
	{ "commit", "use `vmm template`" },
	{ "inspect stats list ls", "use `vmm ps`" },
	{ "info", "use `vmm doctor`" },
	{ "login", "use `skopeo login`" },
	{ .words = "" },
};

const struct advice docker_run_options[] = {
	{ "--network", "use --net user, --net tap:NAME or --net none" },
	{ "-h --hostname", "use --name to set the hostname" },
	{ "--mount --volumes-from", "use -v HOST:GUEST for a directory, or --disk FILE:GUEST for a volume" },
	{ "-P --publish-all --expose", "use --net user, and -p HOST:GUEST for each port" },
	{ "--privileged --cap-add --security-opt", "leave it out: root in the guest has every capability" },
	{ "--cap-drop --group-add --userns", "choose the command's rights with --user" },
	{ "--read-only", "leave it out: the image is never changed, and the guest's writes end with it" },
	{ "--tmpfs --ulimit --sysctl --add-host", "have the command do that itself: it can be root in the guest" },
	{ "--shm-size", "/dev/shm can take half of --memory" },
	{ "--memory-swap --memory-reservation --oom-kill-disable --pids-limit", "a VM's only such limit is --memory" },
	{ "-c --cpu-shares --cpu-quota --cpu-period --cpuset-cpus", "use --cpus, and nice or taskset on vmm itself" },
	{ "--storage-opt", "use --disk-size" },
	{ "--stop-timeout", "use --grace" },
	{ "--restart --health-cmd", "there is no daemon to do that; run vmm under a supervisor such as systemd" },
	{ "--pid --ipc --uts --cgroupns", "a VM has its own kernel, and shares no namespace with the host" },
	{ "--device --gpus", "a guest cannot have the host's devices" },
	{ "--platform", "guests are always linux/amd64" },
	{ "-l --label --log-driver --cidfile --runtime",
	  "that needs an engine; use Podman with --runtime vmm-runtime" },
	{ .words = "" },
};

const struct advice docker_exec_options[] = {
	{ "-d --detach", "use sh -c 'COMMAND >/dev/null 2>&1 &': what is in the background lives on" },
	{ "--privileged", "leave it out: root in the guest has every capability" },
	{ .words = "" },
};

const struct advice docker_ps_options[] = {
	{ "-f --filter --format --no-trunc", "use --json" },
	{ .words = "" },
};

const struct advice docker_stop_options[] = {
	{ "-t --time --timeout", "use --grace" },
	{ .words = "" },
};

const struct advice docker_logs_options[] = {
	{ "-n --tail", "pipe the output to tail" },
	{ "-t --timestamps --since --until", "the log keeps no times" },
	{ .words = "" },
};
