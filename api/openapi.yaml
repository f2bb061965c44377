openapi: 3.0.3
info:
  title: vmm
  version: 1.17.0
  description: >-
    The API on vmm's Unix socket. It is that of Firecracker 1.17.0, and `x-vmm: true` marks each route and key that
    vmm adds. `x-phase` says whether a route works before the VM starts, after, at any time, or only in a sandbox. A
    request that is refused with 400 has changed nothing.

x-replies:
  - &done {"204": {description: Done}, "400": &refused {$ref: "#/components/responses/Refused"}}
  - &unsupported {"400": *refused}
  - &stored {"204": {description: Done}, "400": *refused, "413": *refused}
  - &awaited {"204": {description: Done}, "400": *refused, "500": &failed {$ref: "#/components/responses/Failed"}}

paths:
  /:
    get:
      summary: The VM's id and state
      x-phase: any
      responses:
        "200": {description: The VM, content: {application/json: {schema: {$ref: "#/components/schemas/Instance"}}}}
        "400": *refused
  /version:
    get:
      summary: The release of Firecracker whose API this is
      x-phase: any
      responses:
        "200": {description: The release, content: {application/json: {schema: {$ref: "#/components/schemas/Version"}}}}
        "400": *refused
  /actions:
    put:
      summary: Start the VM, flush the metrics or send Ctrl-Alt-Del
      x-phase: any
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Action"}}}
      responses: *done
  /vm:
    patch:
      summary: Pause or resume
      description: A VM that was loaded paused cannot resume while another VM holds the lock on one of its images.
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/StateChange"}}}
      responses: *done
  /vm/config:
    get:
      summary: The configuration in force
      description: For a sandbox it has the one key sandbox, with the settings that were given.
      x-phase: any
      responses:
        "200":
          description: Done
          content: {application/json: {schema: {$ref: "#/components/schemas/Config"}}}
        "400": *refused
    put:
      summary: Replace the whole configuration, load a snapshot or start a sandbox
      x-vmm: true
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Config"}}}
      responses: *done
  /boot-source:
    put:
      summary: Set the kernel
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/BootSource"}}}
      responses: *done
  /machine-config:
    get:
      summary: The processors and memory
      x-phase: any
      responses:
        "200":
          description: Done
          content: {application/json: {schema: {$ref: "#/components/schemas/Machine"}}}
        "400": *refused
    put:
      summary: Set the processors and memory
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Machine"}}}
      responses: *done
    patch:
      summary: Change some of those settings
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MachineChange"}}}
      responses: *done
  /cpu-config:
    put:
      summary: Set a custom CPU template
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/CpuTemplate"}}}
      responses: *done
  /serial:
    put:
      summary: Set where the console goes, and its rate
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Serial"}}}
      responses: *done
    patch:
      summary: Change the console's rate
      x-vmm: true
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/SerialChange"}}}
      responses: *done
  /drives/{drive_id}:
    parameters: [{name: drive_id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}]
    put:
      summary: Add or replace a drive
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Drive"}}}
      responses: *done
    patch:
      summary: Change a drive's image or rate
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/DriveChange"}}}
      responses: *done
    delete:
      summary: Refused, since it needs PCI hot-plug
      x-phase: any
      responses: *unsupported
  /network-interfaces/{iface_id}:
    parameters: [{name: iface_id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}]
    put:
      summary: Add or replace a network interface
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Interface"}}}
      responses: *done
    patch:
      summary: Change an interface's rates
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/InterfaceChange"}}}
      responses: *done
    delete:
      summary: Refused, since it needs PCI hot-plug
      x-phase: any
      responses: *unsupported
  /pmem/{id}:
    parameters: [{name: id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}]
    put:
      summary: Add or replace a pmem device
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Pmem"}}}
      responses: *done
    patch:
      summary: Change a pmem device's rate
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/PmemChange"}}}
      responses: *done
    delete:
      summary: Refused, since it needs PCI hot-plug
      x-phase: any
      responses: *unsupported
  /shares/{id}:
    parameters: [{name: id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}]
    put:
      summary: Add or replace a shared directory or file
      x-vmm: true
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Share"}}}
      responses: *done
  /vsock:
    put:
      summary: Add or replace the vsock device
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Vsock"}}}
      responses: *done
  /entropy:
    put:
      summary: Add or replace the entropy device
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Entropy"}}}
      responses: *done
    patch:
      summary: Change the entropy device's rate
      x-vmm: true
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Entropy"}}}
      responses: *done
  /balloon:
    get:
      summary: The balloon's settings
      x-phase: any
      responses:
        "200":
          description: Done
          content: {application/json: {schema: {$ref: "#/components/schemas/Balloon"}}}
        "400": *refused
    put:
      summary: Add or replace the balloon
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Balloon"}}}
      responses: *done
    patch:
      summary: Resize the balloon
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/BalloonResize"}}}
      responses: *done
  /balloon/statistics:
    get:
      summary: The guest's latest memory statistics
      x-phase: after
      responses:
        "200":
          description: Done
          content: {application/json: {schema: {$ref: "#/components/schemas/BalloonStatistics"}}}
        "400": *refused
    patch:
      summary: Change how often the guest is asked for them
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/BalloonInterval"}}}
      responses: *done
  /balloon/hinting/start:
    patch:
      summary: Have the guest hint at its free pages
      x-phase: after
      requestBody:
        required: false
        content: {application/json: {schema: {$ref: "#/components/schemas/HintingStart"}}}
      responses: *done
  /balloon/hinting/stop:
    patch:
      summary: End a run of hinting
      x-phase: after
      responses: *done
  /balloon/hinting/status:
    get:
      summary: How far hinting has come
      x-phase: after
      responses:
        "200":
          description: Done
          content: {application/json: {schema: {$ref: "#/components/schemas/HintingStatus"}}}
        "400": *refused
  /mmds:
    get:
      summary: The metadata
      x-phase: any
      responses:
        "200":
          description: Done
          content: {application/json: {schema: {$ref: "#/components/schemas/Metadata"}}}
        "400": *refused
    put:
      summary: Replace the metadata
      x-phase: any
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Metadata"}}}
      responses: *stored
    patch:
      summary: Apply a merge patch (RFC 7396) to the metadata
      x-phase: any
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Metadata"}}}
      responses: *stored
  /mmds/config:
    put:
      summary: Let the guest reach the metadata
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MetadataConfig"}}}
      responses: *done
  /snapshot/create:
    put:
      summary: Save a paused VM
      description: The paths hold the old snapshot or the new one at every moment. A path that is in use is refused.
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotCreate"}}}
      responses: *done
  /snapshot/load:
    put:
      summary: Restore a VM, in a process that has no machine, kernel or device set
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/SnapshotLoad"}}}
      responses: *done
  /snapshot/working-set:
    put:
      summary: Record the pages that a VM restored from a file has used
      x-vmm: true
      x-phase: after
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/WorkingSet"}}}
      responses: *done
  /fork:
    post:
      summary: Make a fork of the VM or sandbox, for another process
      description: >-
        The child's process sends this request when it is given `from`. The fork is a descriptor, which comes by
        SCM_RIGHTS with an interim response, 100. A plain VM needs --allow-fork.
      x-vmm: true
      x-phase: after
      responses: *done
  /sandbox:
    put:
      summary: Start the VM as a sandbox, in a process that has no machine, kernel or device set
      description: The reply comes when the guest is ready for commands.
      x-vmm: true
      x-phase: before
      requestBody:
        required: false
        content: {application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}}
      responses: *awaited
    delete:
      summary: Stop the sandbox's processes, write its disks and end the process
      x-vmm: true
      x-phase: sandbox
      parameters:
        - name: grace_ms
          in: query
          description: The time from SIGTERM until SIGKILL.
          schema: &grace {type: integer, minimum: 0, maximum: 4294967295, default: 5000}
      responses: *awaited
  /sandbox/exec:
    post:
      summary: Run a command
      description: If the client closes its connection, the command is killed with all that it started.
      x-vmm: true
      x-phase: sandbox
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Command"}}}
      responses:
        "200":
          description: What became of the command. With stream, one object on each line, of which the last has status.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Outcome"}}
            application/x-ndjson: {schema: {$ref: "#/components/schemas/OutputLine"}}
        "400": *refused
  /sandbox/files:
    parameters:
      - name: path
        in: query
        required: true
        description: In the guest. A relative path starts at the sandbox's workdir.
        schema: {type: string, minLength: 1}
    get:
      summary: Read a file of any size
      description: After a failure in the middle, the connection is closed before the last chunk.
      x-vmm: true
      x-phase: sandbox
      responses:
        "200": {description: The file, content: &bytes {application/octet-stream: {schema: {type: string, format: binary}}}}
        "400": *refused
        "404": *refused
        "500": *failed
    put:
      summary: Store a file of any size, whole or not at all, and make the directories above it
      x-vmm: true
      x-phase: sandbox
      parameters:
        - {name: mode, in: query, description: In octal., schema: {type: string, pattern: "^0*[1-7][0-7]{0,2}$", default: "644"}}
        - {name: user, in: query, description: "Its owner, as USER[:GROUP].", schema: {type: string}}
      requestBody: {required: false, content: *bytes}
      responses: {<<: *awaited, "404": *refused}
  /sandbox/template:
    put:
      summary: Save the sandbox as a template, and let it run on
      x-vmm: true
      x-phase: sandbox
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Template"}}}
      responses: *awaited
  /logger:
    put:
      summary: Set up the log
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Logger"}}}
      responses: *done
  /metrics:
    put:
      summary: Set up the metrics, once
      x-phase: before
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Metrics"}}}
      responses: *done
  /prometheus:
    get:
      summary: Every metric's total, in Prometheus's text format
      x-vmm: true
      x-phase: any
      responses:
        "200":
          description: Done
          content: {text/plain: {schema: {type: string}}}
        "400": *refused
  /hotplug/memory:
    get:
      summary: Refused, since memory hot-plug is not supported
      x-phase: any
      responses: *unsupported
    put:
      summary: Refused, since memory hot-plug is not supported
      x-phase: any
      responses: *unsupported
    patch:
      summary: Refused, since memory hot-plug is not supported
      x-phase: any
      responses: *unsupported

components:
  responses:
    Refused:
      description: Refused
      content: &fault
        application/json:
          schema: {type: object, required: [fault_message], properties: {fault_message: {type: string, minLength: 1}}}
    Failed: {description: The sandbox has failed, content: *fault}

  schemas:
    Id: &id {type: string, pattern: "^[A-Za-z0-9_]{1,64}$"}
    Count: &count {type: integer, format: int64, minimum: 0}
    Flag: &flag {type: boolean, default: false}
    AddedFlag: &added {type: boolean, nullable: true, x-vmm: true}
    Text: &text {type: string, nullable: true}

    TokenBucket: &bucket
      description: size tokens accrue every refill_time milliseconds. A zero in either turns the bucket off.
      type: object
      nullable: true
      required: [size, refill_time]
      properties:
        size: *count
        one_time_burst: {<<: *count, nullable: true}
        refill_time: *count
    RateLimiter: &limiter
      description: bandwidth counts bytes. A PATCH keeps the bucket that it leaves out.
      type: object
      nullable: true
      additionalProperties: false
      properties: {bandwidth: *bucket, ops: *bucket}

    Instance:
      type: object
      required: [id, state, vmm_version, app_name]
      properties:
        id: {type: string}
        state: {type: string, enum: [Not started, Running, Paused]}
        vmm_version: {type: string, description: As in /version.}
        app_name: {type: string}
    Version:
      type: object
      required: [firecracker_version]
      properties: {firecracker_version: {type: string}}
    Action:
      type: object
      additionalProperties: false
      required: [action_type]
      properties: {action_type: {type: string, enum: [InstanceStart, FlushMetrics, SendCtrlAltDel]}}
    StateChange:
      type: object
      additionalProperties: false
      required: [state]
      properties: {state: {type: string, enum: [Paused, Resumed]}}

    BootSource: &boot
      type: object
      additionalProperties: false
      required: [kernel_image_path]
      properties:
        kernel_image_path: {type: string, description: "PVH, 64-bit ELF or bzImage."}
        initrd_path: *text
        boot_args: *text
    Machine: &machine
      type: object
      additionalProperties: false
      required: [vcpu_count, mem_size_mib]
      properties: &machine-keys
        vcpu_count: {type: integer, minimum: 1, maximum: 64, description: "With smt, 1 or even."}
        mem_size_mib: {type: integer, minimum: 1}
        smt: *flag
        cpu_template: {type: string, enum: [None, C3, T2, T2S, T2CL, T2A]}
        track_dirty_pages: *flag
        huge_pages: {type: string, enum: [None, Transparent, 2M], default: None}
        no_polling: {<<: *added, description: Never spin on a busy queue.}
    MachineChange: {type: object, additionalProperties: false, minProperties: 1, properties: *machine-keys}
    CpuTemplate: &cpu
      description: Numbers start with 0x or 0b. A bitmap holds 0, 1 and x (unchanged), and ends with bit 0.
      type: object
      additionalProperties: false
      properties:
        cpuid_modifiers:
          type: array
          items:
            type: object
            required: [leaf, subleaf, flags, modifiers]
            properties:
              leaf: &number {type: string, pattern: "^(0x[0-9a-fA-F]{1,8}|0b[01]{1,32})$"}
              subleaf: *number
              flags: *count
              modifiers:
                type: array
                items:
                  type: object
                  required: [register, bitmap]
                  properties:
                    register: {type: string, enum: [eax, ebx, ecx, edx]}
                    bitmap: &bitmap {type: string, pattern: "^(0b)?[01x_]*$"}
        msr_modifiers:
          type: array
          items: {type: object, required: [addr, bitmap], properties: {addr: *number, bitmap: *bitmap}}
        kvm_capabilities:
          description: Capabilities that the host must have or, after a "!", need not.
          type: array
          items: {type: string, pattern: "^!?[0-9]+$"}
    Serial: &serial
      type: object
      additionalProperties: false
      properties:
        serial_out_path: {<<: *text, description: A file or FIFO in place of stdout.}
        rate_limiter: *bucket
        when_full:
          description: >-
            Whether the guest waits for a slow reader and the rate limiter, or its output is dropped. The default is
            Wait, or Drop under the name firecracker.
          x-vmm: true
          type: string
          enum: [Wait, Drop]
    SerialChange:
      type: object
      additionalProperties: false
      required: [rate_limiter]
      properties: {rate_limiter: *bucket}

    Drive: &drive
      type: object
      additionalProperties: false
      required: [drive_id, path_on_host, is_root_device]
      properties:
        drive_id: *id
        socket: {type: string, nullable: true, enum: [null], description: vhost-user is refused.}
        path_on_host: {type: string, description: A file or a block device.}
        is_root_device: {type: boolean}
        is_read_only: {<<: *flag, nullable: true}
        partuuid: *text
        cache_type:
          description: Only with Writeback can the guest flush.
          type: string
          enum: [Unsafe, Writeback]
          default: Unsafe
        io_engine: {type: string, enum: [Async, Sync], default: Async}
        rate_limiter: *limiter
        blk_size: {type: integer, nullable: true, default: 512, description: A power of two from 512 to 65536.}
        topology:
          description: Hints for the guest, in units of blk_size.
          type: object
          nullable: true
          additionalProperties: false
          properties:
            physical_block_exp: {type: integer, minimum: 0, maximum: 255}
            alignment_offset: {type: integer, minimum: 0, maximum: 255}
            min_io_size: {type: integer, minimum: 0, maximum: 65535}
            opt_io_size: {type: integer, minimum: 0, maximum: 4294967295}
        discard: {type: boolean, nullable: true, default: true, description: The guest may punch holes in the image.}
        direct: {<<: *added, description: Bypass the host's page cache.}
        shared: &shared {<<: *added, description: Let other VMs write to the image too.}
        ephemeral: &ephemeral {<<: *added, description: Work on a private copy that vanishes with the VM.}
    DriveChange:
      type: object
      additionalProperties: false
      required: [drive_id]
      properties: {drive_id: *id, path_on_host: *text, rate_limiter: *limiter}
    Interface: &interface
      type: object
      additionalProperties: false
      required: [iface_id, host_dev_name]
      properties:
        iface_id: *id
        host_dev_name: {type: string, description: "A tap, which is made if it is absent."}
        guest_mac: {<<: *text, pattern: "^[0-9a-fA-F]{2}(:[0-9a-fA-F]{2}){5}$"}
        mtu: {type: integer, nullable: true, minimum: 68, maximum: 65535}
        rx_rate_limiter: *limiter
        tx_rate_limiter: *limiter
    InterfaceChange:
      type: object
      additionalProperties: false
      required: [iface_id]
      properties: {iface_id: *id, rx_rate_limiter: *limiter, tx_rate_limiter: *limiter}
    Pmem: &pmem
      type: object
      additionalProperties: false
      required: [id, path_on_host]
      properties: {id: *id, path_on_host: {type: string}, root_device: *flag, read_only: *flag, rate_limiter: *limiter}
    PmemChange:
      type: object
      additionalProperties: false
      required: [id]
      properties: {id: *id, rate_limiter: *limiter}
    Share: &share
      x-vmm: true
      type: object
      additionalProperties: false
      required: [id, path_on_host]
      properties:
        id: {<<: *id, description: "The tag that the guest mounts, of at most 36 bytes."}
        path_on_host: {type: string, description: A directory or a regular file.}
        read_only: {<<: *flag, nullable: true}
        uid: &owner
          {type: integer, minimum: 0, maximum: 4294967294, nullable: true,
           description: "Unless the VMM is root, the guest sees its user's files as this uid's and gid's."}
        gid: *owner
        cache_ms:
          {type: integer, minimum: 0, maximum: 4294967295, nullable: true,
           description: How long the guest may miss a change on the host. 0 means 900.}
        detach_on_restore: {<<: *flag, nullable: true, description: A restore with no override for this share does not get its path.}
        refuse_links: {<<: *flag, nullable: true, description: Follow no symbolic link below the current directory on the way to the share.}
    Vsock: &vsock
      type: object
      additionalProperties: false
      required: [guest_cid, uds_path]
      properties:
        guest_cid: {type: integer, minimum: 3, maximum: 4294967294}
        uds_path: {type: string}
        vsock_id: {<<: *text, deprecated: true}
    Entropy: &entropy
      type: object
      additionalProperties: false
      properties: {rate_limiter: *limiter}

    Balloon: &balloon
      type: object
      additionalProperties: false
      required: [amount_mib, deflate_on_oom]
      properties:
        amount_mib: *count
        deflate_on_oom: {type: boolean}
        stats_polling_interval_s: &interval {type: integer, minimum: 0, maximum: 65535}
        free_page_hinting: *flag
        free_page_reporting: *flag
    BalloonResize:
      type: object
      additionalProperties: false
      required: [amount_mib]
      properties: {amount_mib: *count}
    BalloonInterval:
      description: Statistics cannot be turned on or off once the VM has started.
      type: object
      additionalProperties: false
      required: [stats_polling_interval_s]
      properties: {stats_polling_interval_s: *interval}
    BalloonStatistics:
      description: >-
        The other keys are those that the guest reports, of swap_in, swap_out, major_faults, minor_faults, free_memory,
        total_memory, available_memory, disk_caches, hugetlb_allocations, hugetlb_failures, oom_kill, alloc_stall,
        async_scan, direct_scan, async_reclaim and direct_reclaim.
      type: object
      required: [target_pages, actual_pages, target_mib, actual_mib]
      properties: {target_pages: *count, actual_pages: *count, target_mib: *count, actual_mib: *count}
      additionalProperties: *count
    HintingStart:
      type: object
      properties:
        acknowledge_on_stop:
          description: If false, the guest keeps off the hinted pages until /balloon/hinting/stop.
          type: boolean
          default: true
    HintingStatus:
      type: object
      required: [host_cmd]
      properties: {host_cmd: *count, guest_cmd: {<<: *count, nullable: true}}

    Metadata: {description: Any JSON value within --mmds-size-limit.}
    MetadataConfig: &metadata
      type: object
      additionalProperties: false
      required: [network_interfaces]
      properties:
        version: {type: string, enum: [V1, V2], default: V1}
        network_interfaces: {type: array, minItems: 1, items: *id}
        ipv4_address: {<<: *text, default: 169.254.169.254, description: Link-local.}
        imds_compat: *flag

    SnapshotCreate:
      type: object
      additionalProperties: false
      required: [snapshot_path, mem_file_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string, description: A Diff is merged into the file if that exists.}
        snapshot_type: {type: string, enum: [Full, Diff], default: Full}
    WorkingSet:
      type: object
      additionalProperties: false
      required: [working_set_path]
      properties: {working_set_path: {type: string}}
    SnapshotLoad: &snapshot
      description: Give snapshot_path with either mem_backend or mem_file_path; or give from.
      type: object
      additionalProperties: false
      properties:
        from: {<<: *text, x-vmm: true, description: "The API socket of a running VM to fork, in place of the files."}
        snapshot_path: {type: string}
        mem_backend:
          type: object
          additionalProperties: false
          required: [backend_type, backend_path]
          properties: {backend_type: {type: string, enum: [File, Uffd]}, backend_path: {type: string}}
        mem_file_path: {<<: *text, deprecated: true}
        resume_vm: *flag
        track_dirty_pages: *flag
        enable_diff_snapshots: {<<: *flag, deprecated: true}
        clock_realtime: {<<: *flag, description: Move the guest's clock on by the time since the snapshot.}
        huge_pages: {type: string, enum: [Snapshot, None, Transparent, 2M], default: Snapshot}
        working_set_path: {<<: *text, x-vmm: true, description: Recorded pages to read ahead.}
        prefault: {<<: *flag, nullable: true, x-vmm: true, description: Also map those pages before the guest runs.}
        for_recording: {<<: *flag, nullable: true, x-vmm: true, description: Map only the pages that the guest asks for.}
        drive_overrides:
          x-vmm: true
          type: array
          items:
            type: object
            additionalProperties: false
            required: [drive_id]
            properties: {drive_id: *id, path_on_host: *text, ephemeral: *ephemeral, shared: *shared}
        share_overrides: {x-vmm: true, type: array, items: *share}
        network_overrides:
          type: array
          items:
            type: object
            required: [iface_id, host_dev_name]
            properties: {iface_id: *id, host_dev_name: {type: string}}
        vsock_override: {type: object, required: [uds_path], properties: {uds_path: {type: string}}}

    Sandbox: &sandbox
      description: The keys mean what the options of `vmm run` with those names mean.
      x-vmm: true
      type: object
      additionalProperties: false
      properties:
        root: {<<: *text, description: "An erofs or ext4 image or a directory, which is never written; by default BusyBox."}
        image: {<<: *text, description: "In place of root: a container image by name. Its user, directory and environment apply."}
        pull: {type: string, enum: [missing, always, never], description: "When to ask the image's registry; by default missing."}
        template: {<<: *text, description: "A directory to clone. It settles root and the keys from kernel to root_device."}
        from:
          <<: *text
          description: >-
            A running sandbox to fork: its name or, with a slash, the socket of its API. It settles what a template
            does, and net is by default the parent's.
        kernel: *text
        kernel_args: *text
        cpus: {type: integer, nullable: true, minimum: 1, maximum: 64, default: 1}
        memory_mib: {type: integer, nullable: true, minimum: 48, default: 512}
        disk_size_mib: {type: integer, nullable: true, minimum: 16, default: 4096}
        root_device: {type: string, enum: [auto, pmem, block], default: auto}
        name: {<<: *text, pattern: "^[A-Za-z0-9][-A-Za-z0-9_.]{0,39}$", description: The hostname.}
        user: &user {<<: *text, description: "USER[:GROUP], as names from the image or as numbers."}
        workdir: &workdir {<<: *text, description: "An absolute path, which is made if it is missing."}
        env: &env
          anyOf:
            - {type: object, nullable: true, additionalProperties: {type: string}}
            - {type: array, items: {type: string, description: NAME=VALUE}}
        shares: &mounts
          type: array
          nullable: true
          maxItems: 14
          items:
            type: object
            additionalProperties: false
            required: [host_path, guest_path]
            properties:
              host_path: {type: string, description: "A directory or a file to share; or a volume, made if it is missing."}
              guest_path: {type: string, description: An absolute path.}
              read_only: {<<: *flag, nullable: true}
              size_mib: {type: integer, nullable: true, minimum: 0, description: Of a new volume. 0 means 16384.}
              no_dirsync: {<<: *flag, nullable: true, description: A volume syncs its directories only when asked.}
        disks: *mounts
        net: {type: string, enum: [none, user, tap], default: none, description: On the API user needs --allow-helpers.}
        allow:
          type: array
          nullable: true
          description: All that the guest may reach with user. An empty list allows nothing.
          items: {type: string, description: "NAME[:PORT] or RANGE[:PORT]", example: "*.example.org:443"}
        allow_private: {<<: *flag, nullable: true}
        publish: {type: array, nullable: true, items: {type: string, description: "[ADDRESS:]HOST_PORT:GUEST_PORT[/udp]"}}
        tap: *text
        ip: {<<: *text, example: 10.0.0.2/24}
        gateway: *text
        dns: *text
        scratch_dir: {<<: *text, description: "Where the guest's disk is kept; by default $TMPDIR or /var/tmp."}
        for_template: {<<: *flag, nullable: true, description: Needed to save a sandbox that has no network.}
        cache_dir: {<<: *text, description: "Where booted guests are kept, to start from; by default ~/.cache/vmm/bases."}
        no_cache: {<<: *flag, nullable: true, description: "Always boot, and keep no booted guest."}
    Command:
      type: object
      additionalProperties: false
      required: [argv]
      properties:
        argv: {type: array, items: {type: string}, description: It may be empty only with run_image.}
        env: *env
        workdir: *workdir
        user: *user
        stdin: {<<: *text, description: The command's whole input.}
        timeout_ms: {<<: *count, nullable: true, description: The time until SIGTERM; 0 for none.}
        grace_ms: {<<: *grace, nullable: true, description: The time from then until SIGKILL.}
        encoding:
          description: Of stdin, stdout and stderr. As text, a byte that is not UTF-8 becomes U+FFFD.
          type: string
          enum: [text, base64]
          default: text
        stream: {<<: *flag, nullable: true, description: "Send the output as it comes, with no limit."}
        tty: {<<: *flag, nullable: true, description: Give it a terminal of 80 by 24.}
        background: {<<: *flag, nullable: true, description: "Give it no streams, and reply as soon as it runs. It takes no stdin or timeout_ms."}
        run_image: {<<: *flag, nullable: true, description: "Run it as `vmm run --image` does, through the image's entry point."}
        entrypoint: {<<: *text, description: "With run_image: in place of the image's entry point and command."}
        init: {<<: *flag, nullable: true, description: "With run_image: do not make it process 1."}
    OutputLine:
      type: object
      additionalProperties: false
      properties: &outcome
        status:
          description: >-
            The command's own, 124 after a timeout, 125 if the sandbox failed, 126 or 127 if the command could not be
            executed or found, or 128 plus a signal's number.
          type: integer
        stdout: {type: string}
        stderr: {type: string}
        truncated: {type: boolean, description: "stdout or stderr had more than 1 MiB, and the rest was dropped."}
        timed_out: {type: boolean}
        out_of_memory: {type: boolean, description: The guest's kernel killed a process for lack of memory.}
        error: {type: string, description: "Why the command did not run, or why the sandbox failed under it."}
    Outcome: {type: object, additionalProperties: false, required: [status, stdout, stderr], properties: *outcome}
    Template:
      type: object
      additionalProperties: false
      required: [path]
      properties: {path: {type: string, description: "A directory, which is made if it is missing."}}

    Logger: &logger
      type: object
      additionalProperties: false
      properties:
        log_path: {<<: *text, description: A file or FIFO.}
        level: {<<: *text, example: Info, description: "Off, Error, Warning, Info, Debug or Trace, in any letter case."}
        show_level: {<<: *flag, nullable: true}
        show_log_origin: {<<: *flag, nullable: true}
        module: {<<: *text, description: Log only from source files whose path holds this text.}
    Metrics: &metrics
      type: object
      required: [metrics_path]
      properties:
        metrics_path: {type: string, description: A file or FIFO.}
        emit_id: *flag
        properties: {type: object, nullable: true, additionalProperties: {type: string}}

    Config:
      description: Also the config file's format. A GET shows logger, metrics and cpu-config as null.
      type: object
      properties:
        boot-source: *boot
        machine-config: *machine
        cpu-config: {anyOf: [{<<: *cpu, nullable: true}, {type: string, description: A file that holds one.}]}
        drives: {type: array, items: *drive}
        network-interfaces: {type: array, items: *interface}
        pmem: {type: array, items: *pmem}
        shares: {x-vmm: true, type: array, items: *share}
        vsock: {<<: *vsock, nullable: true}
        entropy: {<<: *entropy, nullable: true}
        balloon: {<<: *balloon, nullable: true}
        mmds-config: {<<: *metadata, nullable: true}
        logger: {<<: *logger, nullable: true}
        metrics: {<<: *metrics, nullable: true}
        memory-hotplug: {type: object, nullable: true, enum: [null], description: Anything else is refused.}
        serial: {<<: *serial, x-vmm: true}
        snapshot: {<<: *snapshot, x-vmm: true}
        sandbox: *sandbox
