# The flags of `vllm serve` in vLLM 0.35.0, read from its parser, apart from --help, --model and --config.
# A word is NAME[,ALIAS][=DEFAULT]. A switch that is not plain is turned off by --no-NAME, or by
# exchanging "enable" and "disable" at the start of its name. A list takes several values in a row.
switches: >-
  allow-credentials allow-deprecated-quantization async-scheduling checkpoint-prepare-on-startup
  cohere-is-reasoning-model cudagraph-metrics data-parallel-external-lb,-dpe data-parallel-hybrid-lb,-dph
  dcp-q-replicate disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
  disable-hybrid-kv-cache-manager disable-nccl-for-dp-synchronization disable-sliding-window
  disable-uvicorn-access-log enable-auto-tool-choice enable-batch-sharded-sampling enable-chunked-prefill
  enable-cumem-allocator enable-dbo enable-elastic-ep enable-ep-weight-filter enable-eplb
  enable-expert-parallel,-ep enable-extensible-kv-cache enable-fault-tolerance enable-flash-late-interaction
  enable-flashinfer-autotune enable-force-include-usage enable-hc-sp enable-layerwise-nvtx-tracing
  enable-log-deltas enable-log-outputs enable-log-requests enable-logging-iteration-details enable-lora
  enable-lora-embedding-modules enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint
  enable-mfu-metrics enable-mixed-moe-lora-format enable-mm-embeds enable-moe-shared-loras
  enable-nccl-comm-suspend enable-offline-docs enable-per-request-metrics enable-prefix-caching
  enable-prompt-embeds enable-prompt-tokens-details enable-request-id-headers enable-return-routed-experts
  enable-scale-out enable-server-load-tracking enable-shm-tensor-arena enable-sleep-mode enable-ssl-refresh
  enable-tokenizer-info-endpoint enable-tower-connector-lora enable-trace-replay enforce-eager
  exclude-tools-when-tool-choice-none fail-on-environ-validation fully-sharded-loras interleave-mm-strings
  jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill language-model-only log-error-stack
  long-prefill-token-threshold-adaptive mm-device-do-normalize mm-encoder-only monokernel numa-bind
  ray-workers-use-nsight return-sampling-mask return-tokens-as-token-ids scheduler-reserve-full-isl
  shuffle-safetensors-files skip-mm-profiling skip-tokenizer-init sleep-mode-offload-cudagraph
  specialize-active-lora swa-bounded-replay tokens-only trust-remote-code trust-request-chat-template
  trust-request-mm-kwargs use-fp64-gumbel use-replayssm use-tqdm-on-load
plain switches: >-
  aggregate-engine-logging data-parallel-multi-port-external-lb,-dpm disable-log-stats grpc headless
options: >-
  additional-config all2all-backend=auto allowed-headers allowed-local-media-path allowed-methods
  allowed-origins anthropic-disabled-thinking-effort=auto api-server-count,-asc async-scheduling-depth=2
  attention-backend attention-config,-ac aux-output-config block-size cache-aware-admission-threshold=0.5
  cache-aware-admission-window=0 chat-template chat-template-content-format=auto code-revision
  cohere-format=cmd4 compilation-config,-cc config-format=auto convert=auto cp-kv-cache-interleave-size
  cpu-distributed-timeout-seconds cpu-offload-gb=0 custom-histogram-buckets data-parallel-address,-dpa
  data-parallel-backend,-dpb=mp data-parallel-coordinator-startup-timeout-seconds=120 data-parallel-rank,-dpn
  data-parallel-rpc-port,-dpp data-parallel-size,-dp=1 data-parallel-size-local,-dpl
  data-parallel-start-rank,-dpr data-parallel-supervisor-port=9256 dbo-decode-token-threshold=32
  dbo-prefill-token-threshold=512 dbo-schedule dcp-comm-backend dcp-kv-cache-interleave-size=1
  decode-context-parallel-size,-dcp=1 default-chat-template-kwargs default-mm-loras device-ids
  diffusion-config,-dc disable-access-log-for-endpoints distributed-executor-backend
  distributed-timeout-seconds download-dir dp-supervisor-probe-failure-threshold=3
  dp-supervisor-probe-interval-s=5.0 dp-supervisor-probe-timeout-s=5.0 dp-sync-interval=16 dtype=auto
  ec-events-config ec-manager-config ec-transfer-config elastic-ep-max-dp-size encoder-cache-size
  engram-config eplb-config expert-placement-strategy=linear fault-tolerance-config fingerprint-mode=full
  fingerprint-value gdn-prefill-backend generation-config=auto
  gpu-memory-utilization,device-memory-utilization grpc-port h11-max-header-count=256
  h11-max-incomplete-event-size=4194304 headless-client-handshake-address hf-config-path hf-overrides hf-token
  host io-processor-plugin ir-op-priority jit-monitor-mode=warn kda-decode-backend kda-prefill-backend
  kernel-config kv-cache-dtype=auto kv-cache-memory-bytes kv-cache-metrics-sample=0.01 kv-events-config
  kv-offloading-backend=native kv-offloading-size kv-transfer-config limit-mm-per-prompt linear-backend=auto
  load-format=auto log-level logging-config logprobs-mode=raw_logprobs long-prefill-token-threshold=0
  lora-dtype=auto lora-split-k-reduction=atomic mamba-backend mamba-block-size mamba-cache-dtype=auto
  mamba-cache-philox-rounds=0 mamba-prefill-backend mamba-ssm-cache-dtype=auto mamba-ssu-algorithm
  master-addr=127.0.0.1 master-port=29501 max-async-kv-loads-per-step max-cpu-loras max-cudagraph-capture-size
  max-expert-lora-rank max-log-len max-logprobs=20 max-lora-cls-labels max-lora-rank=16 max-loras=1
  max-model-len max-num-active-seqs max-num-batched-tokens max-num-inflight-kv-loads max-num-queued-reqs
  max-num-queued-tokens max-num-scheduled-tokens max-num-seqs max-parallel-loading-workers max-tokenize-tokens
  media-io-kwargs middleware mm-encoder-attn-backend mm-encoder-attn-dtype mm-encoder-fp8-scale-path
  mm-encoder-fp8-scale-save-margin=1.5 mm-encoder-fp8-scale-save-path mm-encoder-tp-mode=weights
  mm-hasher-algorithm=blake3 mm-ipc-gpu-memory-gb=0 mm-processor-cache-gb=4 mm-processor-cache-type=lru
  mm-processor-device=auto mm-processor-kwargs mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb=128
  mm-tensor-ipc=direct_rpc mm-tensor-refs-config model-class-overrides model-impl=auto
  model-loader-extra-config moe-backend=auto nnodes,-n=1 node-rank,-r=0 num-gpu-blocks-override
  offload-backend=auto offload-group-size=0 offload-num-in-group=1 offload-prefetch-step=1 optimization-level
  otlp-traces-endpoint override-generation-config per-request-spec-decode-metrics=none
  performance-mode=balanced pipeline-parallel-size,-pp=1 pooler-config port=8000 pp-microbatch-min-tokens=4096
  prefill-context-parallel-size,-pcp=1 prefill-schedule-interval=1 prefix-cache-retention-interval=0
  prefix-caching-hash-algo=sha256 prefix-match-unit profiler-config pt-load-map-location=cpu quantization,-q
  quantization-config reasoning-config reasoning-effort-map reasoning-parser reasoning-parser-plugin
  renderer-num-workers replayssm-buffer-len=16 response-role=assistant revision root-path runner=auto
  safetensors-load-strategy safetensors-prefetch-block-size=16777216 safetensors-prefetch-num-threads=8
  scheduler-cls scheduling-policy=fcfs seed=0 show-hidden-metrics-for-version shutdown-timeout=0
  sleep-mode-backend=cumem sparse-indexer-topk-backend=auto spec-method spec-model spec-tokens
  speculative-config,-sc sse-keep-alive-interval=0 ssl-ca-certs ssl-cert-reqs=0 ssl-certfile ssl-ciphers
  ssl-keyfile stream-interval=1 structured-outputs-config tensor-parallel-size,-tp=1 tokenizer
  tokenizer-mode=auto tokenizer-revision tool-call-parser tool-parser-plugin tool-server tool-strict-level
  ubatch-size=0 uds uvicorn-log-level=info video-pruning-method=evs video-pruning-rate watchdog-config
  watermark-config watermark=0.0 weight-transfer-config worker-cls=auto worker-extension-cls
lists: >-
  allowed-media-domains api-key collect-detailed-traces cpu-offload-params cudagraph-capture-sizes
  ignore-patterns kv-cache-dtype-skip-layers logits-processors lora-modules lora-target-modules
  masked-token-ids numa-bind-cpus numa-bind-nodes offload-params served-model-name
  sleep-preserve-parameter-names
speculative keys: >-
  attention_backend code_revision draft_decode_context_parallel_size draft_enable_eplb
  draft_lm_head_quantization draft_load_config draft_model_config draft_parallel_config draft_sample_method
  draft_tensor_parallel_size dspark_draft_topk enable_adaptive_verification enforce_eager
  fly_entropy_threshold fly_entropy_top_k fly_window_size index_share_for_mtp_iteration kv_cache_dtype
  max_model_len method model moe_backend num_speculative_tokens num_speculative_tokens_per_batch_size
  parallel_drafting prefill_context_kv_only prompt_lookup_max prompt_lookup_min quantization
  rejection_sample_method revision speculator_options subfolder suffix_decoding_corpus_tokens
  suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
  suffix_decoding_min_token_prob synthetic_acceptance_length synthetic_acceptance_rates target_model_config
  target_parallel_config tensor_parallel_size use_local_argmax_reduction xpress_topc
