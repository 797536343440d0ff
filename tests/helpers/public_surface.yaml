# The public surface of release fe71c01, as public_surface.py recorded it. Do not edit it by hand.
# Each word is one fact. An argument is [POSITION:]NAME[:TYPE][=DEFAULT], and is required without a default.
arguments:
  specjax.LLM: 0:model speculative_config=None **kwargs
  specjax.LLM.generate: 0:prompts 1:sampling_params=None use_tqdm=True tools=None tool_choice=None
    parallel_tool_calls=True
  specjax.LLM.chat: 0:messages 1:sampling_params=None use_tqdm=True chat_template_kwargs=None
    tools=None tool_choice=None parallel_tool_calls=True
  specjax.LLM.stream: 0:prompt 1:sampling_params=None chat_template_kwargs=None tools=None tool_choice=None
    parallel_tool_calls=True
  specjax.LLM.get_default_sampling_params: ''
  specjax.LLM.warm_up: ''
  specjax.LLM.reset_prefix_cache: ''
  specjax.CheckpointError: '*args **kwargs'
  specjax.Completion: 0:index 1:text 2:token_ids 3:finish_reason 4:stop_reason 5:logprobs 6:stats
    7:reasoning='' 8:content='' 9:tool_calls=<factory>
  specjax.Delta: 0:index 1:text 2:token_ids 3:logprobs 4:draft_spans 5:completion 6:reasoning=''
    7:content='' 8:tool_calls=<factory>
  specjax.DeviceError: '*args **kwargs'
  specjax.InputError: 0:message 1:field=None
  specjax.Logprob: 0:logprob 1:rank 2:decoded_token
  specjax.RequestOutput: 0:prompt 1:prompt_token_ids 2:prompt_logprobs 3:outputs 4:num_cached_tokens
  specjax.SamplingParams: n=1 temperature=1.0 top_k=0 top_p=1.0 min_p=0.0 seed=None presence_penalty=0.0
    frequency_penalty=0.0 repetition_penalty=1.0 logit_bias=<factory> min_tokens=0 max_tokens=16
    stop=() stop_token_ids=() ignore_eos=False include_stop_str_in_output=False skip_special_tokens=True
    logprobs=None prompt_logprobs=None max_speculative_tokens=None structured_outputs=None
  specjax.SamplingParams.of: '**kwargs'
  specjax.SpecjaxError: '*args **kwargs'
  specjax.SpeculationStats: 0:num_drafts=0 1:num_draft_tokens=0 2:num_accepted_tokens_per_pos=()
  specjax.SpeculationStats.total: 0:parts
  specjax.StructuredOutputsParams: 0:json=None 1:regex=None 2:choice=None 3:grammar=None 4:json_object=None
    5:disable_any_whitespace=False 6:disable_additional_properties=False 7:whitespace_pattern=None
  specjax.StructuredOutputsParams.parse: 0:value
  specjax.ToolCall: 0:index 1:id 2:name 3:arguments
  specjax.ToolCall.to_dict: ''
  specjax.generate: 0:model 1:prompt raw=False chat_template_kwargs=None tools=None tool_choice=None
    parallel_tool_calls=True **kwargs
  specjax_serving.Client: 0:address='localhost:50051' api_key=None ca_certs=None
  specjax_serving.Client.generate: 0:prompt timeout=None **kwargs
  specjax_serving.Client.stream: 0:prompt timeout=None **kwargs
  specjax_serving.Client.statistics: timeout=None
  specjax_serving.Client.close: ''
  specjax_serving.Client.__enter__: ''
  specjax_serving.Client.__exit__: '*args'
properties:
  specjax.Completion.message: ''
  specjax.Completion.cumulative_logprob: ''
  specjax.Delta.finish_reason: ''
  specjax.SpeculationStats.num_accepted_tokens: ''
  specjax.SpeculationStats.mean_accepted_length: ''
  specjax.SpeculationStats.per_position_acceptance_rate: ''
error bases:
  specjax.CheckpointError: SpecjaxError Exception
  specjax.DeviceError: SpecjaxError Exception
  specjax.InputError: SpecjaxError ValueError Exception
  specjax.SpecjaxError: Exception
settings:
  EngineConfig: model revision=None speculative_config=None dtype='auto' quantization=None kv_cache_dtype='auto'
    load_format='auto' max_model_len=None max_num_seqs=None max_num_batched_tokens=None enable_prefix_caching=True
    gpu_memory_utilization=0.92 kv_cache_memory_bytes=None num_gpu_blocks_override=None tensor_parallel_size=1
    data_parallel_size=1 seed=None kernels='auto' reasoning_parser='auto' tool_call_parser='auto'
  SpeculativeConfig: method=None model=None revision=None num_speculative_tokens=None quantization=None
    kv_cache_dtype='auto' max_model_len=None draft_tensor_parallel_size=None draft_sample_method='coupled'
    rejection_sample_method='standard' synthetic_acceptance_length=None synthetic_acceptance_rates=None
    dspark_draft_topk=None prompt_lookup_min=None prompt_lookup_max=None num_speculative_tokens_per_batch_size=None
    enable_adaptive_verification=False enable_lookup=True suffix_decoding_max_tree_depth=24
    suffix_decoding_corpus_tokens=1048576 suffix_decoding_max_cached_requests=10000
  TrainingConfig: model method out work=None format='speculators' slim=False revision=None seed=0
    answers=None taps=None quantization=None max_tokens=1024 max_model_len=None max_num_seqs=48
    temperature=0.7 raw=False chat_template_kwargs={} spec_tokens=None draft_vocab_size=None
    drafter_config={} init=None steps=2000 batch_size=None anchors=256 optimizer='muon' learning_rate=None
    hard_labels=False report_every=200 coordinator=None num_processes=1 process_id=0
  ServerConfig: host='127.0.0.1' port=8000 grpc_port=None grpc=False root_path='' allowed_origins=[]
    api_key=[] ssl_certfile=None ssl_keyfile=None ssl_ca_certs=None ssl_cert_reqs=0 served_model_name=[]
    chat_template=None default_chat_template_kwargs={} generation_config='auto' override_generation_config={}
    enable_force_include_usage=False max_logprobs=20 max_num_queued_reqs=None max_request_bytes=16777216
    stall_timeout=60 engine_timeout=600 shutdown_timeout=30 disable_log_stats=False log_stats_interval=10
    disable_uvicorn_access_log=False
commands:
  generate: 0:MODEL:str 1:PROMPT:str=None --raw:bool=False --chat-template-kwargs:str=None --color:bool=None
    --no-color:bool=None --compare:bool=False --json:bool=False --speculative-config:str=None
    -sc:str=None --spec-method:str=None --spec-model:str=None --spec-tokens:str=None --revision:str=None
    --dtype:str=None --quantization:str=None -q:str=None --kv-cache-dtype:str=None --load-format:str=None
    --max-model-len:int=None --max-num-seqs:int=None --max-num-batched-tokens:int=None --gpu-memory-utilization:float=None
    --kv-cache-memory-bytes:int=None --kernels:str=None --tensor-parallel-size:int=None -tp:int=None
    --max-tokens:int=None --min-tokens:int=None --temperature:float=None --top-k:int=None --top-p:float=None
    --min-p:float=None --seed:int=None --n:int=None -n:int=None --presence-penalty:float=None
    --frequency-penalty:float=None --repetition-penalty:float=None --logit-bias:str=None --stop:list[str]=None
    --stop-token-ids:list[int]=None --ignore-eos:bool=None --structured-outputs:str=None --logprobs:int=None
    --prompt-logprobs:int=None --max-speculative-tokens:int=None
  bench: --dataset:str 0:MODEL:str=None --endpoint:str=None --request-rate:float=None --api-key:str=None
    $SPECJAX_API_KEY:str=None --ca-certs:Path=None --prompt-column:str=None --num-prompts:int=8
    --concurrency:str=None --repeats:int=3 --raw:bool=False --chat-template-kwargs:str=None
    --json:bool=False --speculative-config:str=None -sc:str=None --spec-method:str=None --spec-model:str=None
    --spec-tokens:str=None --revision:str=None --dtype:str=None --quantization:str=None -q:str=None
    --kv-cache-dtype:str=None --load-format:str=None --max-model-len:int=None --max-num-batched-tokens:int=None
    --gpu-memory-utilization:float=None --kv-cache-memory-bytes:int=None --kernels:str=None
    --tensor-parallel-size:int=None -tp:int=None --max-tokens:int=None --min-tokens:int=None
    --temperature:float=None --top-k:int=None --top-p:float=None --min-p:float=None --seed:int=None
    --presence-penalty:float=None --frequency-penalty:float=None --repetition-penalty:float=None
    --logit-bias:str=None --stop:list[str]=None --stop-token-ids:list[int]=None --ignore-eos:bool=None
    --structured-outputs:str=None --logprobs:int=None --prompt-logprobs:int=None --max-speculative-tokens:int=None
  tune: 0:MODEL:str --dataset:str --speculative-config:list[str]=None -sc:list[str]=None --spec-tokens:str=None
    --concurrency:str=1,4,16 --prompt-column:str=None --num-prompts:int=4 --repeats:int=3 --out:Path=specjax-tune.html
    --raw:bool=False --chat-template-kwargs:str=None --json:bool=False --spec-method:str=None
    --spec-model:str=None --revision:str=None --dtype:str=None --quantization:str=None -q:str=None
    --kv-cache-dtype:str=None --load-format:str=None --max-model-len:int=None --max-num-batched-tokens:int=None
    --gpu-memory-utilization:float=None --kv-cache-memory-bytes:int=None --kernels:str=None
    --tensor-parallel-size:int=None -tp:int=None --max-tokens:int=None --min-tokens:int=None
    --temperature:float=None --top-k:int=None --top-p:float=None --min-p:float=None --seed:int=None
    --presence-penalty:float=None --frequency-penalty:float=None --repetition-penalty:float=None
    --logit-bias:str=None --stop:list[str]=None --stop-token-ids:list[int]=None --ignore-eos:bool=None
    --structured-outputs:str=None --logprobs:int=None --prompt-logprobs:int=None
  train: 0:MODEL:str --method:str --prompts:list[str] --out:Path --prompt-column:str=None --raw:bool=False
    --chat-template-kwargs:str=None --json:bool=False --work:Path=None --format:str=None --slim:bool=None
    --revision:str=None --seed:int=None --answers:int=None --taps:str=None --quantization:str=None
    -q:str=None --max-tokens:int=None --max-model-len:int=None --max-num-seqs:int=None --temperature:float=None
    --spec-tokens:int=None --draft-vocab-size:int=None --drafter-config:str=None --init:str=None
    --steps:int=None --batch-size:int=None --anchors:int=None --optimizer:str=None --learning-rate:float=None
    --hard-labels:bool=None --report-every:int=None --coordinator:str=None --num-processes:int=None
    --process-id:int=None
  convert: 0:SOURCE:str 1:OUT:Path --to:str=specjax --dtype:str=auto --quantize:str=None --quantization:str=None
    -q:str=None --revision:str=None --target:str=None --verify:bool=False --dry-run:bool=False
    --force:bool=False --json:bool=False
  inspect: 0:MODEL:str --device:str=None --context:int=4096 --json:bool=False --speculative-config:str=None
    -sc:str=None --spec-method:str=None --spec-model:str=None --spec-tokens:str=None --revision:str=None
    --dtype:str=None --quantization:str=None -q:str=None --kv-cache-dtype:str=None --max-model-len:int=None
    --max-num-seqs:int=None --max-num-batched-tokens:int=None --gpu-memory-utilization:float=None
    --kv-cache-memory-bytes:int=None --tensor-parallel-size:int=None -tp:int=None
  doctor: --check:bool=False --output:Path=specjax-check.json --tensor-parallel-size:int=1 -tp:int=1
    --minutes:float=7.5 --json:bool=False
  serve: 0:MODEL:str --seed:int=None --enable-prefix-caching:bool=True --no-enable-prefix-caching:bool=True
    --enable-auto-tool-choice:bool=True --no-enable-auto-tool-choice:bool=True --speculative-config:str=None
    -sc:str=None --spec-method:str=None --spec-model:str=None --spec-tokens:str=None --revision:str=None
    --dtype:str=None --quantization:str=None -q:str=None --kv-cache-dtype:str=None --load-format:str=None
    --max-model-len:int=None --max-num-seqs:int=None --max-num-batched-tokens:int=None --gpu-memory-utilization:float=None
    --kv-cache-memory-bytes:int=None --kernels:str=None --tensor-parallel-size:int=None -tp:int=None
    --host:str=None --port:int=None --grpc-port:int=None --grpc:bool=None --served-model-name:list[str]=None
    --api-key:list[str]=None --ssl-certfile:str=None --ssl-keyfile:str=None --ssl-ca-certs:str=None
    --ssl-cert-reqs:int=None --allowed-origins:str=None --root-path:str=None --chat-template:str=None
    --default-chat-template-kwargs:str=None --reasoning-parser:str=None --tool-call-parser:str=None
    --generation-config:str=None --override-generation-config:str=None --enable-force-include-usage:bool=None
    --max-logprobs:int=None --max-num-queued-reqs:int=None --max-request-bytes:int=None --stall-timeout:float=None
    --engine-timeout:float=None --shutdown-timeout:float=None --log-stats-interval:float=None
    --disable-log-stats:bool=None --disable-uvicorn-access-log:bool=None --data-parallel-size:int=None
    -dp:int=None --num-gpu-blocks-override:int=None --config:str=None
http routes:
  /v1/chat/completions: POST
  /v1/completions: POST
  /tokenize: POST
  /detokenize: POST
  /v1/models: GET
  /v1/models/{name:path}: GET
  /ping: GET POST
  /health: GET HEAD
  /version: GET
  /metrics: GET
grpc methods:
  grpc.health.v1.Health: Check:unary_unary List:unary_unary Watch:unary_stream
  specjax.v1.Inference: Generate:unary_unary GenerateStream:unary_stream GetStatistics:unary_unary
  vllm.grpc.engine.VllmEngine: Generate:unary_stream HealthCheck:unary_unary FlushCache:unary_unary
    Abort:unary_unary GetModelInfo:unary_unary GetServerInfo:unary_unary GetLoads:unary_unary
    GetTokenizer:unary_stream
  grpc.reflection.v1alpha.ServerReflection: ServerReflectionInfo:stream_stream
proto:
  FinishReason: 0:FINISH_REASON_UNSPECIFIED 1:FINISH_REASON_STOP 2:FINISH_REASON_LENGTH
  GenerateRequest: 1:text:oneof_prompt(string) 2:chat:oneof_prompt(Chat) 3:tokens:oneof_prompt(TokenIds)
    4:raw:bool 5:chat_template_kwargs:string 6:sampling:Sampling 7:model:string 8:tools:repeated(Tool)
    9:tool_choice:oneof_choice(string) 10:tool_name:oneof_choice(string) 11:parallel_tool_calls:optional(bool)
  Tool: 1:name:string 2:description:string 3:parameters:string 4:strict:bool
  ToolCall: 1:id:string 2:name:string 3:arguments:string
  Chat: 1:messages:repeated(Message)
  Message: 1:role:string 2:content:string 3:reasoning:string 4:tool_calls:repeated(ToolCall)
    5:tool_call_id:string
  TokenIds: 1:ids:repeated(uint32)
  Sampling: 1:max_tokens:optional(uint32) 2:temperature:optional(double) 3:top_k:optional(int32)
    4:top_p:optional(double) 5:min_p:optional(double) 6:seed:optional(int64) 7:n:optional(uint32)
    8:presence_penalty:optional(double) 9:frequency_penalty:optional(double) 10:repetition_penalty:optional(double)
    11:logit_bias:repeated(Sampling.LogitBiasEntry) 12:min_tokens:optional(uint32) 13:stop:repeated(string)
    14:stop_token_ids:repeated(uint32) 15:ignore_eos:optional(bool) 16:include_stop_str_in_output:optional(bool)
    17:skip_special_tokens:optional(bool) 18:logprobs:optional(uint32) 19:prompt_logprobs:optional(uint32)
    20:max_speculative_tokens:optional(uint32) 21:structured_outputs:StructuredOutputs
  Sampling.LogitBiasEntry: 1:key:uint32 2:value:double
  StructuredOutputs: 1:json:optional(string) 2:regex:optional(string) 3:choice:repeated(string)
    4:grammar:optional(string) 5:json_object:bool 6:disable_any_whitespace:bool 7:whitespace_pattern:optional(string)
    8:disable_additional_properties:bool
  GenerateResponse: 1:outputs:repeated(Output) 2:usage:Usage 3:prompt_logprobs:repeated(Position)
  Output: 1:index:uint32 2:text:string 3:token_ids:repeated(uint32) 4:logprobs:repeated(Position)
    5:finish_reason:FinishReason 6:stop_string:oneof_stop_reason(string) 7:stop_token_id:oneof_stop_reason(uint32)
    8:speculation:Speculation 9:reasoning:string 10:content:string 11:tool_calls:repeated(ToolCall)
  Position: 1:token:Logprob 2:top:repeated(Logprob)
  Logprob: 1:token_id:uint32 2:text:string 3:logprob:float 4:rank:uint32
  Usage: 1:prompt_tokens:uint32 2:cached_tokens:uint32 3:output_tokens:uint32
  Speculation: 1:num_drafts:uint64 2:num_draft_tokens:uint64 3:num_accepted_tokens:uint64 4:mean_accepted_length:double
    5:per_position_acceptance_rate:repeated(double)
  GetStatisticsRequest: ''
  Statistics: 1:model:string 2:max_model_len:uint32 3:num_speculative_tokens:uint32 4:backend:string
    5:uptime_seconds:double 6:running_requests:uint32 7:waiting_requests:uint32 8:kv_cache_usage:double
    9:prompt_tokens:uint64 10:cached_tokens:uint64 11:output_tokens:uint64 12:preemptions:uint64
    13:speculation:Speculation
  Inference: Generate:GenerateRequest->GenerateResponse GenerateStream:GenerateRequest->GenerateResponse
    GetStatistics:GetStatisticsRequest->Statistics
vllm flags:
  ignored switches: --aggregate-engine-logging --allow-credentials --allow-deprecated-quantization
    --async-scheduling --cudagraph-metrics --disable-cascade-attn --disable-chunked-mm-input
    --disable-custom-all-reduce --disable-fastapi-docs --disable-hybrid-kv-cache-manager --disable-log-requests
    --disable-mm-preprocessor-cache --disable-sliding-window --enable-chunked-prefill --enable-dbo
    --enable-eplb --enable-expert-parallel --enable-extensible-kv-cache --enable-flashinfer-autotune
    --enable-log-any --enable-mfu-metrics --enable-offline-docs --enable-per-request-metrics
    --enable-prompt-tokens-details --enable-request-id-headers --enable-server-load-tracking
    --enable-sleep-mode --enable-ssl-refresh --enable-tokenizer-info-endpoint --enforce-eager
    --exclude-tools-when-tool-choice-none --kv-cache-metrics --kv-sharing-fast-prefill --language-model-only
    --log-error-stack --numa-bind --skip-mm-profiling --trust-remote-code --use-tqdm-on-load
    --no-async-scheduling
  ignored options: --any-backend=1 --additional-config=1 --allowed-headers=1 --allowed-local-media-path=1
    --allowed-media-domains=1 --allowed-methods=1 --api-server-count=1 --attention-config=1
    --block-size=1 --chat-template-content-format=1 --code-revision=1 --collect-detailed-traces=1
    --compilation-config=1 --config-format=1 --cudagraph-capture-sizes=1 --disable-access-log-for-endpoints=1
    --download-dir=1 --h11-any=1 --kernel-config=1 --limit-mm-per-prompt=1 --log-config-file=1
    --log-level=1 --long-prefill-token-threshold=1 --mamba-any=1 --max-cudagraph-capture-size=1
    --max-log-len=1 --max-parallel-loading-workers=1 --max-seq-len-to-capture=1 --media-io-kwargs=1
    --mm-any=1 --model-impl=1 --model-loader-extra-config=1 --optimization-level=1 --otlp-traces-endpoint=1
    --per-request-spec-decode-metrics=1 --performance-mode=1 --prefix-caching-hash-algo=1 --profiler-config=1
    --reasoning-config=1 --safetensors-any=1 --scheduling-policy=1 --stream-interval=1 --structured-outputs-config=1
    --swap-space=1 --tokenizer-mode=1 --uvicorn-log-level=1
  harmless values: --convert=auto --convert=none --cpu-offload-gb=0 --decode-context-parallel-size=1
    --logprobs-mode=raw_logprobs --nnodes=1 --pipeline-parallel-size=1 --response-role=assistant
    --runner=auto --runner=generate
  short forms: -sc=1 -q=1 -tp=1 -dp=1 -pp=1 -ep -cc=1 -ac=1 --device-memory-utilization=1
  sizes: --kv-cache-memory-bytes=8k --kv-cache-memory-bytes=1.3G --max-model-len=8k --max-model-len=1.3G
    --max-num-batched-tokens=8k --max-num-batched-tokens=1.3G --max-request-bytes=8k --max-request-bytes=1.3G
  others: -O3 --max-model-len=auto --max_num_seqs=1 -sc.method=mtp
