"""What happens to each of vLLM's settings that specjax lacks, as a flag of `serve` or a keyword of `LLM`.

A setting that only tunes vLLM's own machinery is ignored, with a notice. A setting that would change the
output, what is served or who may use it is refused with the reason, unless its value changes nothing.

In the tables, NAME is a switch, NAME= takes a value, and NAME+ takes several. The values after NAME=, with |
between them, are those that change nothing. `Rule.passes` lists the values that do so for any setting.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from specjax.errors import InputError

log = logging.getLogger("specjax")

NO_EFFECT = "{} has no effect in specjax."


class Rule(NamedTuple):
    """The treatment of one setting. `message` is the notice or the error, with {} for the setting's name."""

    refused: bool
    message: str
    takes: Literal["nothing", "value", "list"] = "value"
    harmless: tuple[str, ...] = ()  # Values, or the names of other settings whose value this one may repeat.

    def passes(self, value: Any, others: Mapping[str, Any]) -> bool:
        """Whether `value` asks for nothing, beside the `others` that were given."""
        is_empty = isinstance(value, str | Mapping | list | tuple | set) and not value
        if value is None or value is False or is_empty or value == "auto":
            return True
        text, others = str(value).removesuffix(".0"), {"data_parallel_size": 1, **others}
        return any(text == str(others.get(word, word)) for word in self.harmless)

    def apply(self, name: str) -> None:
        """Log the notice or raise the error, for a setting that the user spelled as `name`."""
        if self.refused:
            raise InputError(self.message.format(name), name)
        log.warning("%s", self.message.format(name))


def _rules(refused: bool, message: str, words: str) -> dict[str, Rule]:
    kinds: dict[str, Any] = {"": "nothing", "=": "value", "+": "list"}
    return {
        name: Rule(refused, message, kinds[mark], tuple(values.split("|")) if values else ())
        for name, mark, values in re.findall(r"([\w*]+)([=+]?)(\S*)", words)
    }


def _ignore(reason: str, words: str) -> dict[str, Rule]:
    return _rules(False, f"{NO_EFFECT} {reason}".rstrip(), words)


def _refuse(reason: str, words: str) -> dict[str, Rule]:
    return _rules(True, f"specjax does not support {{}}. {reason}", words)


_PLUGINS = "It loads no plug-ins or custom classes."
_ONE_MACHINE = "One server runs on one machine, with tensor and data parallelism over that machine's devices."
_NO_TRANSFER = "It keeps its cache to itself, so prefill and decoding run in the same server."
_NO_LORA = "It does not apply LoRA adapters. Merge the adapter into its base model, and give the result."

ENGINE_RULES = {
    **_ignore(
        "It chooses its own kernels, and compiles with XLA.",
        """additional_config= all2all_backend= attention_backend= attention_config= compilation_config=
        cudagraph_capture_sizes+ disable_cascade_attn enable_flashinfer_autotune enforce_eager
        gdn_prefill_backend= ir_op_priority= kda_decode_backend= kda_prefill_backend= kernel_config=
        linear_backend= mamba_backend= mamba_prefill_backend= mamba_ssu_algorithm= max_cudagraph_capture_size=
        max_seq_len_to_capture= model_impl= moe_backend= monokernel optimization_level= performance_mode=
        sparse_indexer_topk_backend= use_fp64_gumbel""",
    ),
    **_ignore(
        "It has its own scheduler, which always splits long prompts and runs ahead of the device.",
        """async_scheduling async_scheduling_depth= cache_aware_admission_threshold=
        cache_aware_admission_window= enable_chunked_prefill long_prefill_token_threshold=
        long_prefill_token_threshold_adaptive max_async_kv_loads_per_step= max_num_inflight_kv_loads=
        prefill_schedule_interval= renderer_num_workers= scheduler_reserve_full_isl stream_interval=
        watermark=""",
    ),
    **_ignore(
        "max_num_seqs and max_num_batched_tokens limit its batches.",
        "max_num_active_seqs= max_num_scheduled_tokens=",
    ),
    **_ignore(
        "It lays out its own cache, which stays on the device.",
        """block_size= disable_hybrid_kv_cache_manager enable_cumem_allocator enable_extensible_kv_cache
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint kv_offloading_backend=
        kv_offloading_size= kv_sharing_fast_prefill mamba_block_size= mamba_cache_dtype=
        mamba_cache_philox_rounds= mamba_config= mamba_ssm_cache_dtype= prefix_cache_retention_interval=
        prefix_caching_hash_algo= prefix_match_unit= replayssm_buffer_len= swa_bounded_replay swap_space=
        use_replayssm""",
    ),
    **_ignore(
        "One process drives all the devices, and tensor parallelism also divides the experts.",
        """cp_kv_cache_interleave_size= cpu_distributed_timeout_seconds= data_parallel_address=
        data_parallel_backend= data_parallel_coordinator_startup_timeout_seconds= data_parallel_rpc_port=
        dbo_decode_token_threshold= dbo_prefill_token_threshold= dbo_schedule= dcp_comm_backend=
        dcp_kv_cache_interleave_size= dcp_q_replicate disable_custom_all_reduce
        disable_nccl_for_dp_synchronization distributed_executor_backend= distributed_timeout_seconds=
        dp_sync_interval= elastic_ep_max_dp_size= enable_batch_sharded_sampling enable_dbo
        enable_ep_weight_filter enable_eplb enable_expert_parallel enable_hc_sp enable_shm_tensor_arena
        eplb_config= expert_placement_strategy= fault_tolerance_config= master_addr= master_port= numa_bind
        numa_bind_cpus+ numa_bind_nodes+ pp_microbatch_min_tokens= ubatch_size=""",
    ),
    **_ignore(
        "It reads the weights in its own way, and keeps them on the device.",
        """allow_deprecated_quantization config_format= cpu_offload_params+ enable_nccl_comm_suspend
        enable_sleep_mode engram_config= ignore_patterns+ max_parallel_loading_workers=
        model_loader_extra_config= offload_backend= offload_num_in_group=1 offload_params+
        offload_prefetch_step=1 pt_load_map_location= safetensors_load_strategy=
        safetensors_prefetch_block_size= safetensors_prefetch_num_threads= shuffle_safetensors_files
        sleep_mode_backend= sleep_mode_offload_cudagraph sleep_preserve_parameter_names+ use_tqdm_on_load""",
    ),
    **_ignore(
        "It runs only the language model, and refuses images and audio.",
        """allowed_local_media_path= allowed_media_domains+ disable_chunked_mm_input
        disable_mm_preprocessor_cache ec_manager_config= enable_mm_embeds encoder_cache_size=
        interleave_mm_strings language_model_only limit_mm_per_prompt= media_io_kwargs= mm_device_do_normalize
        mm_encoder_attn_backend= mm_encoder_attn_dtype= mm_encoder_fp8_scale_path=
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_path= mm_encoder_only mm_encoder_tp_mode=
        mm_hasher_algorithm= mm_ipc_gpu_memory_gb= mm_processor_cache_gb= mm_processor_cache_type=
        mm_processor_device= mm_processor_kwargs= mm_shm_cache_buffer_name= mm_shm_cache_max_object_size_mb=
        mm_tensor_ipc= skip_mm_profiling video_pruning_method= video_pruning_rate=""",
    ),
    **_ignore(
        "It has its own log and metrics.",
        """aggregate_engine_logging collect_detailed_traces+ cudagraph_metrics custom_histogram_buckets=
        enable_layerwise_nvtx_tracing enable_logging_iteration_details enable_mfu_metrics
        fail_on_environ_validation jit_monitor_mode= jit_monitor_verbose kv_cache_metrics
        kv_cache_metrics_sample= log_level= logging_config= otlp_traces_endpoint=
        per_request_spec_decode_metrics= profiler_config= ray_workers_use_nsight
        show_hidden_metrics_for_version= watchdog_config=""",
    ),
    **_ignore(
        "It does not apply LoRA adapters.",
        """enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        enable_tower_connector_lora fully_sharded_loras lora_dtype= lora_split_k_reduction=
        lora_target_modules+ max_cpu_loras= max_expert_lora_rank= max_lora_cls_labels= max_lora_rank=
        max_loras= specialize_active_lora""",
    ),
    **_ignore("It never runs a checkpoint's code.", "code_revision= trust_remote_code"),
    **_ignore("Set HF_HUB_CACHE to choose where downloads go.", "download_dir="),
    **_ignore(
        "It always uses the Hugging Face tokenizer, and has its own chat template for DeepSeek-V3.2.",
        "tokenizer_mode=hf|deepseek_v32",
    ),
    **_ignore("It keeps the model's windows. max_model_len caps the context.", "disable_sliding_window"),
    **_ignore("reasoning_parser chooses the marks around thinking.", "reasoning_config="),
    **_ignore(
        "Set a grammar's options in each request, and the format of thinking with reasoning_parser.",
        "structured_outputs_config=",
    ),
    **_refuse(
        _ONE_MACHINE,
        """data_parallel_external_lb data_parallel_hybrid_lb data_parallel_rank=
        data_parallel_size_local=data_parallel_size data_parallel_start_rank=0
        decode_context_parallel_size=1 enable_elastic_ep enable_fault_tolerance nnodes=1 node_rank=0
        pipeline_parallel_size=1 prefill_context_parallel_size=1""",
    ),
    **_refuse(_NO_TRANSFER, "ec_events_config= ec_transfer_config= kv_events_config= kv_transfer_config="),
    **_refuse(_NO_LORA, "default_mm_loras= enable_lora"),
    **_refuse(
        _PLUGINS,
        """io_processor_plugin= logits_processors+ model_class_overrides= reasoning_parser_plugin=
        scheduler_cls= worker_cls= worker_extension_cls=""",
    ),
    **_refuse(
        "It only generates text, token by token, from text or token ids.",
        "convert=none diffusion_config= enable_prompt_embeds pooler_config= runner=generate",
    ),
    **_refuse(
        "It returns only tokens and their raw logprobs.",
        """aux_output_config= enable_return_routed_experts enable_trace_replay logprobs_mode=raw_logprobs
        return_sampling_mask""",
    ),
    **_refuse(
        "The weights must fit on the devices. Try quantization, or a higher tensor_parallel_size.",
        "cpu_offload_gb=0 offload_group_size=0",
    ),
    **_refuse(
        "It cannot pause its engine or replace its weights. Start it again instead.",
        "checkpoint_prepare_on_startup weight_transfer_config=",
    ),
    **_refuse(
        "quantization and kv_cache_dtype apply to every layer alike.",
        "kv_cache_dtype_skip_layers+ quantization_config=",
    ),
    **_refuse("Change the model's config with hf_overrides instead.", "hf_config_path= rope_scaling="),
    **_refuse("Set HF_TOKEN instead.", "hf_token=True"),
    **_refuse("Choose devices with HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES instead.", "device_ids="),
    **_refuse("Give each request a logit_bias or allowed_token_ids instead.", "masked_token_ids+"),
    **_refuse("It does not watermark its output.", "watermark_config="),
}

SERVER_RULES = {
    **_rules(
        False,
        "{} is not needed, as specjax always does this.",
        """enable_prompt_tokens_details enable_request_id_headers enable_server_load_tracking
        enable_tokenizer_info_endpoint""",
    ),
    **_ignore(
        "It has its own log and metrics, and never logs a prompt or a reply.",
        """disable_access_log_for_endpoints= disable_log_requests enable_log_deltas enable_log_outputs
        enable_log_requests enable_per_request_metrics log_config_file= log_error_stack max_log_len=
        uvicorn_log_level=""",
    ),
    **_ignore(
        "One process serves all the requests.",
        """api_server_count= data_parallel_supervisor_port= dp_supervisor_probe_failure_threshold=
        dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=""",
    ),
    **_ignore(
        "It lacks the routes that this is for.",
        """cohere_format= cohere_is_reasoning_model enable_flash_late_interaction enable_offline_docs
        enable_scale_out mm_tensor_refs_config= trust_request_mm_kwargs""",
    ),
    **_ignore(
        "--allowed-origins is its only setting for requests from browsers.",
        "allow_credentials allowed_headers= allowed_methods=",
    ),
    **_ignore(
        "It has a fixed limit on a request's headers.", "h11_max_header_count= h11_max_incomplete_event_size="
    ),
    **_ignore("It gives the chat template each message's content as text.", "chat_template_content_format="),
    **_ignore("It reads its certificate once, so restart it to use a new one.", "enable_ssl_refresh"),
    **_ignore("Its replies have no system_fingerprint.", "fingerprint_mode= fingerprint_value="),
    **_ignore("It sends no comments to keep an idle stream open.", "sse_keep_alive_interval="),
    **_refuse(
        _ONE_MACHINE, "data_parallel_multi_port_external_lb headless headless_client_handshake_address="
    ),
    **_refuse(_NO_LORA, "lora_modules+"),
    **_refuse(_PLUGINS, "middleware= tool_parser_plugin="),
    **_refuse("It runs no tools itself. The client runs them.", "tool_server="),
    **_refuse('Give "strict": true in each tool whose schema must hold.', "tool_strict_level="),
    **_refuse("It never runs a client's template. Give --chat-template.", "trust_request_chat_template"),
    **_refuse("Its replies always have the role assistant.", "response_role=assistant"),
    **_refuse(
        "A request that disables thinking gets the effort none.", "anthropic_disabled_thinking_effort=none"
    ),
    **_refuse("It always serves all of its routes.", "tokens_only"),
    **_refuse(
        "--max-num-queued-reqs and --max-request-bytes limit what it takes on.",
        "max_num_queued_tokens= max_tokenize_tokens=",
    ),
    **_refuse("It listens only on TCP. Give --host and --port.", "uds="),
    **_refuse("It uses the default ciphers. Put a proxy in front of it to choose others.", "ssl_ciphers="),
}

# Other releases of vLLM have more flags in these families, and `serve` ignores those too. A * is any text.
FLAG_FAMILIES = _ignore("", "*_backend= enable_log_* h11_*= mamba_*= mm_*= safetensors_*=")

# The settings that `specjax serve` has and `LLM` has no use for.
_SERVER_SETTINGS = """
    allowed_origins api_key disable_fastapi_docs disable_log_stats disable_uvicorn_access_log
    enable_auto_tool_choice enable_force_include_usage engine_timeout exclude_tools_when_tool_choice_none grpc
    grpc_port host log_stats_interval max_num_queued_reqs max_request_bytes port reasoning_effort_map
    return_tokens_as_token_ids root_path served_model_name shutdown_timeout ssl_ca_certs ssl_cert_reqs
    ssl_certfile ssl_keyfile stall_timeout
"""
KEYWORD_RULES = {
    **ENGINE_RULES,
    **_rules(
        False, "{} has no effect here, as it is for the server.", " ".join([*SERVER_RULES, _SERVER_SETTINGS])
    ),
    **_refuse("That file is for `specjax serve`. Give its settings as keywords.", "config="),
}

# The keys of `speculative_config`.
SPECULATIVE_RULES = {
    **_ignore(
        "It chooses how to load and run the drafter, and that cannot change the output.",
        """attention_backend= code_revision= disable_padded_drafter_batch draft_decode_context_parallel_size=1
        draft_enable_eplb draft_load_config= enforce_eager
        index_share_for_mtp_iteration moe_backend= parallel_drafting suffix_decoding_max_spec_factor=
        suffix_decoding_min_token_prob= use_local_argmax_reduction""",
    ),
    **_ignore(
        "It lacks the method that this is for.",
        "fly_entropy_threshold= fly_entropy_top_k= fly_window_size= xpress_topc=",
    ),
    **_refuse('Download that folder, and give its path as the "model".', "subfolder="),
    **_refuse("The key for the drafter is draft_tensor_parallel_size.", "tensor_parallel_size="),
    **_refuse(_NO_TRANSFER, "prefill_context_kv_only"),
    **_refuse(_PLUGINS, "speculator_options="),
    **_refuse(
        "That key holds an object of vLLM's own. Remove it.",
        "draft_model_config= draft_parallel_config= target_model_config= target_parallel_config=",
    ),
}


def names_of(rules: Mapping[str, Rule], refused: bool) -> frozenset[str]:
    """The names of the settings that are refused, or of those that are ignored."""
    return frozenset(name for name, rule in rules.items() if rule.refused == refused)
