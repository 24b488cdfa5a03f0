"""The sentences of warnings, assumptions and remedies. Whoever has the figures fills them in with ``format``."""

# What a trial assumed
PRECISION = "precision: {precision}"
OPTIMIZER = "optimizer: {name}"
DEFAULT_OPTIMIZER = "optimizer: AdamW (the default)"
INFERRED_STEP = "step: {call}; loss: {loss}"
INFERRED_STEP_WITHOUT_LOSS = "step: {call}, with no loss"
SHARDED = "ranks: {ranks}, sharded by the model function (FSDP2)"
REPLICATED = "ranks: {ranks}, in DistributedDataParallel"
LIGHTNING_STEP = "step, optimizer and callbacks: the module's own, in a Trainer; precision: {precision}"
HUGGING_FACE_STEP = "step, collator and optimizer: the Trainer's; precision: {precision}"
ORDINARY_LOOP = "loop: ordinary, with the last step's output alive and zero_grad after the forward pass"
LEAN_LOOP = "loop: lean, with zero_grad first and no output kept"
LEAN_GAIN = (
    "a lean loop could fit up to about {size}: call zero_grad() before the forward pass, keep only the loss, and "
    'pass loop="lean"'
)
TRUE_ORDER = (
    "order: {name} is not shuffled, so only neighbouring samples were taken to meet; a shuffled run may need more"
)
WORST_BATCH = "worst batch: built around {sample}"

# Why a trial failed
TOO_FEW_STEPS = "The loop ended after {steps} of {least} steps, so nothing is proved."
NO_BACKWARD = "No step ran a backward pass: training_step returned no loss."
PEAK_OVER_CAP = "The peak of {peak} is over the limit of {cap}."
HEAP_WOULD_GROW = (
    "It ran, but in a long run the heap can grow by {added}, which with the peak of {peak} is over the budget of "
    "{budget}."
)
HEAP_NEEDS_ROOM = (
    "{added} is left free, since glibc's heap can grow by that much in a long run. A larger size may fit if both the "
    "search and the run start with MALLOC_MMAP_THRESHOLD_=65536, which makes steps slower."
)
HEAP_NOT_SEEN = (
    "/proc/self/mem could not be read, so no room was left for glibc's heap to grow in a long run. Start both the "
    "search and the run with MALLOC_MMAP_THRESHOLD_=65536."
)
BASELINE_OVER_CAP = "The process is over the limit before it has built the model."
FRAGMENTS = "It ran, but replays of its allocations show that fragmentation would end a longer run."
CONSTANT_RETRIES = "It fits only through allocator retries at every step, which is slow."
IN_CLEAN_UP = "{message} (raised while cleaning up, where a device's asynchronous errors arrive)"
OTHER_RANK_FAILED = "Stopped because another rank failed."
PAST_TIMEOUT = "Timed out: the trial was still running after timeout={seconds:g} s."
NO_PROGRESS = "Timed out: the worker made no progress for {seconds:.0f} s. If it was only slow, pass timeout."
QUEUES_DO_NOT_FIT = "When full, the loader's queues would hold {queued}, and {place} has room for {room}."
HOST_NEARLY_FULL = "Stopped with less than {reserve} of the host's memory left."
STOPPED_OVER_CAP = "Stopped at {used}, over the limit of {cap}."

# Remedies
LESS_FRAGMENTATION = "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad to fewer shapes."
LESS_HOST_MEMORY = "Use fewer DataLoader workers or a smaller prefetch_factor, or give the host more RAM or /dev/shm."
PASS_A_STEP = "The step was inferred as {call}. If that is wrong, pass step=lambda model, batch: loss."
FIND_BAD_INDEX = "Run one step on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to see which index is bad."
MAKE_SENDABLE = "Create it on first use, or pass functions that build the model and the loader."
XLA_GRAPH_LIMIT = (
    "XLA's graph has more inputs than the runtime supports. Each weight, optimizer state and Python scalar is one "
    "input at any batch size. Cut the graph with torch_xla.sync() after the backward pass, use fewer or stacked "
    "parameter tensors, or lower XLA_PARAMETER_WRAPPING_THREADSHOLD below the limit."
)
RECOMPILE_LIMIT = (
    "torch.compile reached its recompile limit within one batch size, so the workload's own shapes or guards "
    "exhaust it, and the real run would fail or fall back to eager mode. Compile with dynamic=True, pad to a few "
    "fixed shapes, or raise torch._dynamo.config.recompile_limit. TORCH_LOGS=recompiles shows what changes."
)

# Checks that were skipped or cut short
NOT_REPLAYED = (
    "The validation's allocations could not be replayed ({reason}), so fragmentation in a longer run was not checked. "
    "If the shapes of your batches vary, raise margin."
)
PARTLY_REPLAYED = (
    "The model allocates so often that only {done} of {planned} longer runs were replayed, so fragmentation was "
    "checked less than usual. If the shapes of your batches vary a lot, raise margin."
)
PARTIAL_SCAN = (
    "The scan of {name} was partial: it read {read:,} of {whole} samples in {seconds:g} s. "
    "If the others can be larger, the size may not survive them; raise scan_seconds."
)
PARTIAL_BATCH_SCAN = (
    "The scan of the loader's batches was partial. If later ones can be larger, the size may not "
    "survive them; raise scan_seconds, or return a DataLoader so that single samples can be scanned."
)
IN_PROCESS = "The search ran in this process, so no fresh process has validated the size: {reason}"
FEWER_RANKS = (
    "Trials ran on {count} of world_size={wanted} ranks, as this machine has room for no more. "
    "DDP's buckets were counted, and are the same on any number of ranks; a sharded model needs less on more."
)
COMMUNICATOR_ALLOWANCE = (
    " NCCL's buffers for that many ranks could not be measured, so 512 MiB or 2% of the device, whichever is more, was "
    "left for them."
)
GLOO_INSTEAD = (
    "{backend} could not start ({error}), so the ranks used gloo, and {backend}'s own buffers were not measured."
)
SETTINGS_NOT_SENT = "These settings could not be read or sent, so the other process has their defaults: {names}."

# Other warnings
SLOWER_PLAN = (
    "At this size the allocator refused a request and the run went on. cuDNN does that when a plan's workspace does "
    "not fit, and then keeps a slower plan, so a smaller size may train faster."
)
CAME_AND_WENT = (
    "Another process held {taken} of {device} for a while. The trials that it overlapped were run again. If it comes "
    "back during the real run, the size may not survive."
)
CAME_AND_STAYED = (
    "Another process took {taken} of {device} during the search, and still held it after {seconds:g} s. The size "
    "allows for that; search again once it has gone."
)
WAITED_TO_START = "Memory on {device} was too short to start a trial, until another process gave some back."
WAITING = "another process is using the device's memory; trying again in {seconds:g} s"
ONLY_LEAN_FITS = (
    "No size fits in an ordinary loop, so this one is for a lean loop: call zero_grad() before the forward pass, and "
    'keep no output (loss = criterion(model(x), y)). Pass loop="lean" to say that yours does.'
)
DERIVED_SIZE = "The {name} loader derives its own size from the one searched: {seen}."
FROZEN_AS_TRAINED = (
    "Frozen parameters were sized as trained, because an optimizer holds them or a fine-tuning "
    "callback will release them ({count:,} values). If they stay frozen, pass include_frozen=False."
)
MANUAL_ACCUMULATION = "Lightning does not accumulate under manual optimization: step every {steps} batches yourself."
NO_SAFE_SIZE = "Some configurations fit at no batch size, so no size is safe everywhere; narrow the space."
SAFE_FOR_THE_REST = " {size} is safe for the checked ones that do fit."
HEAVIER_THAN_CORNERS = (
    "A random configuration was heavier than the corners, so a heavier one may exist. Raise max_configs."
)
NOT_ISOLATED = "Not measured on their own: {names}. Raising max_configs may cover them."
LEFT_ON_HOST = (
    "{device} could not take the model back after the search ({error}). Its weights, gradients and optimizer state are "
    "whole, and are now on the CPU. Once there is room, move them with model.to(device) and "
    "optimizer.load_state_dict(optimizer.state_dict())."
)
NOT_SAVED = "This report was not saved:"
SAFE_SIZE_FAILED = "No size for the whole sweep could be validated: {error}"
