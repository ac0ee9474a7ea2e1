"""State as transformers, PEFT, timm and Lightning keep it."""

import copy

import torch
from scenarios import (
    create_mlp,
    create_step,
    flatten_parameters,
    get_device,
    randn,
    repeat,
    require,
    scenario,
)
from torch import nn

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def create_language_model(family="Llama", **options):
    transformers = require("transformers")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = getattr(transformers, f"{family}Config")(**SIZES, **heads, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config).to(get_device()).eval()


def create_bert():
    transformers = require("transformers")
    config = transformers.BertConfig(**SIZES, num_attention_heads=2)
    return transformers.BertForSequenceClassification(config).to(get_device()).eval()


def create_tokens(count=1):
    return torch.randint(3, 64, (1, count), device=get_device())


def prefill(model, count, cache=None):
    cache = cache or require("transformers").StaticCache(config=model.config, max_cache_len=32)
    model(create_tokens(count), past_key_values=cache)
    return cache


def decode(step, start, count=5):
    for position in range(start, start + count):
        yield step(create_tokens(), torch.tensor([[position]], device=get_device()))


def decode_with(wrap, model, cache=None, count=5):
    cache = prefill(model, 3, cache)
    step = wrap(lambda t, p: model(t, position_ids=p, past_key_values=cache).logits)
    return decode(step, 3, count)


def create_peft_model(kind="Lora", **options):
    peft = require("peft")
    options = options or {"r": 2, "init_lora_weights": False}
    configs = [getattr(peft, f"{kind}Config")(target_modules=["0", "2"], **options) for _ in "ab"]
    model = peft.get_peft_model(create_mlp(), configs[0], adapter_name="first")
    model.add_adapter("second", configs[1])
    return model.to(get_device()).eval()


def create_vit(**options):
    module = require("timm.models.vision_transformer")
    model = module.VisionTransformer(16, 8, embed_dim=16, depth=2, num_heads=2, **options)
    return model.to(get_device()).eval()


def create_images():
    return randn(2, 3, 16, 16)


def create_lightning_module():
    class Regressor(require("lightning").LightningModule):
        def __init__(self, scale=1.0):
            super().__init__()
            self.save_hyperparameters({"scale": scale})
            self.network, self.outputs = create_mlp(), []

        def forward(self, x):
            return self.network(x.to(self.dtype)) * self.hparams.scale

        def validation_step(self, x):
            self.outputs.append({"loss": self(x).mean(), "size": len(x)})

    return Regressor().to(get_device())


# transformers


@scenario(max_captures=1)
def test_static_cache_reset_between_requests(wrap):
    model = create_language_model()
    cache = prefill(model, 3)
    step = wrap(lambda t, p: model(t, position_ids=p, past_key_values=cache).logits)
    yield from decode(step, 3)
    cache.reset()
    prefill(model, 5, cache)
    yield from decode(step, 5)


@scenario()
def test_new_static_cache_for_each_request(wrap):
    model, cache = create_language_model(), None
    step = wrap(lambda t, p: model(t, position_ids=p, past_key_values=cache).logits)
    for length in 3, 5:
        cache = prefill(model, length)
        yield from decode(step, length)


@scenario()
def test_static_cache_as_argument(wrap):
    fast = wrap(model := create_language_model())
    cache = prefill(model, 3)
    yield from decode(lambda t, p: fast(t, position_ids=p, past_key_values=cache).logits, 3)


@scenario(r"changes `cache.layers\[0\].keys`")
def test_dynamic_cache(wrap):
    model = create_language_model()
    yield from decode_with(wrap, model, require("transformers").DynamicCache(config=model.config))


@scenario("cumulative_length")
def test_sliding_cache_crosses_its_window(wrap):
    yield from decode_with(wrap, create_language_model("Mistral", sliding_window=8), count=12)


@scenario()
def test_qwen_with_a_static_cache(wrap):
    yield from decode_with(wrap, create_language_model("Qwen3"))


@scenario()
def test_returned_cache_is_the_callers_own(wrap):
    fast = wrap(model := create_language_model())
    for output in [fast(create_tokens(3), use_cache=True) for _ in range(4)]:
        yield model(create_tokens(), past_key_values=output.past_key_values).logits


@scenario()
def test_attention_implementation_switched(wrap):
    fast = wrap(model := create_language_model(use_cache=False))
    for name in "sdpa", "eager":
        model.set_attn_implementation(name)
        yield from (output.logits for output in repeat(fast, create_tokens(4)))


@scenario()
def test_hidden_states_enabled_in_the_config(wrap):
    fast = wrap(model := create_bert())
    for model.config.output_hidden_states in False, True:
        yield from map(dict, repeat(fast, create_tokens(4)))


@scenario()
def test_embeddings_resized(wrap):
    fast = wrap(model := create_language_model(use_cache=False))
    for size in 64, 72:
        model.resize_token_embeddings(size, mean_resizing=False)
        yield from (output.logits for output in repeat(fast, create_tokens(4)))


@scenario()
def test_layers_removed_by_the_config(wrap):
    fast = wrap(model := create_language_model(use_cache=False))
    for model.config.num_hidden_layers in 2, 1:
        yield from (output.logits for output in repeat(fast, create_tokens(4)))


@scenario()
def test_problem_type_set_by_the_first_call(wrap):
    fast, labels = wrap(model := create_bert()), torch.tensor([1], device=get_device())
    for _ in range(2):
        model.config.problem_type = None
        yield from (output.loss for output in repeat(fast, create_tokens(4), labels=labels))


@scenario()
def test_batch_encoding_and_model_output_as_arguments(wrap):
    transformers, model = require("transformers"), create_bert()
    encode, pool = wrap(lambda batch: model.bert(**batch)), wrap(lambda out: out[0].mean(1))
    for _ in range(4):
        yield pool(encode(transformers.BatchEncoding({"input_ids": create_tokens(4)})))


@scenario()
def test_logits_processor_changed(wrap):
    transformers = require("transformers")
    processors = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(0.5)])
    fast = wrap(lambda scores: processors(None, scores))
    yield from repeat(fast)
    processors[0].temperature = 2.0
    yield from repeat(fast)
    processors.append(transformers.TopKLogitsWarper(2))
    yield from repeat(fast)


@scenario(grad=True)
def test_gradient_checkpointing_enabled(wrap):
    model = create_language_model(use_cache=False).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = wrap(create_step(lambda tokens: model(tokens).logits, optimizer))
    yield from repeat(step, create_tokens(4))
    model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    yield from repeat(step, create_tokens(4))


# PEFT


@scenario(max_captures=2)
def test_adapters_switched(wrap):
    fast = wrap(model := create_peft_model())
    for name in ["first", "second"] * 3:
        model.set_adapter(name)
        yield from repeat(fast, count=2)


@scenario()
def test_adapter_disabled_and_unloaded(wrap):
    yield from repeat(fast := wrap(model := create_peft_model()))
    with model.disable_adapter():
        yield from repeat(fast)
    model.merge_and_unload()
    yield from repeat(fast)


@scenario()
def test_adapter_merged_and_unmerged(wrap):
    yield from repeat(fast := wrap(model := create_peft_model()))
    for change in model.merge_adapter, model.unmerge_adapter:
        change()
        yield from repeat(fast)


@scenario()
def test_adapter_rescaled(wrap):
    yield from repeat(fast := wrap(model := create_peft_model()))
    with require("peft.helpers").rescale_adapter_scale(model, 0.25):
        yield from repeat(fast)
    yield from repeat(fast)


@scenario()
def test_two_adapters_active_then_one_deleted(wrap):
    fast = wrap(model := create_peft_model())
    model.base_model.set_adapter(["first", "second"])
    yield from repeat(fast)
    model.base_model.delete_adapter("second")
    yield from repeat(fast)


@scenario()
def test_dora(wrap):
    fast = wrap(model := create_peft_model(r=2, init_lora_weights=False, use_dora=True))
    for name in "first", "second":
        model.set_adapter(name)
        yield from repeat(fast)


@scenario()
def test_ia3(wrap):
    fast = wrap(model := create_peft_model("IA3", feedforward_modules=[], init_ia3_weights=False))
    for name in "first", "second":
        model.set_adapter(name)
        yield from repeat(fast)


@scenario("next_id|functools.partial|new partial")
def test_mixed_batch_of_adapters(wrap):
    fast = wrap(create_peft_model())
    yield from repeat(fast, adapter_names=["first", "second"] * 2, count=8)


@scenario(grad=True)
def test_adapters_trained_in_turn(wrap):
    model = create_peft_model().train()
    step = wrap(create_step(model, torch.optim.SGD(model.parameters(), 0.1)))
    for name in "first", "second", "first":
        model.set_adapter(name)
        yield from repeat(step)
    yield flatten_parameters(model)


# timm


@scenario()
def test_classifier_reset(wrap):
    fast = wrap(model := create_vit())
    yield from repeat(fast, create_images())
    model.reset_classifier(3, "avg")
    model.to(get_device())
    yield from repeat(fast, create_images())


@scenario()
def test_drop_path_rate_scheduled(wrap):
    fast = wrap(model := create_vit(drop_path_rate=0.1).train())
    for model.blocks[1].drop_path1.drop_prob in 0.1, 0.8:
        yield from repeat(fast, create_images())


@scenario()
def test_fused_attention_disabled(wrap):
    fast = wrap(model := create_vit())
    for model.blocks[0].attn.fused_attn in True, False:
        yield from repeat(fast, create_images())


@scenario()
def test_feature_hooks(wrap):
    model = create_vit()
    hooks = require("timm.models").FeatureHooks(["blocks.0"], model.named_modules())
    fast = wrap(lambda images: (model(images), hooks.get_output(images.device))[1])
    yield list(repeat(fast, create_images()))


@scenario()
def test_exponential_moving_average(wrap):
    model = create_mlp()
    average = require("timm.utils").ModelEmaV3(model, decay=0.5)
    update = wrap(lambda: average.update(model))
    for average.decay in [0.5] * 4 + [0.9] * 4:
        model[0].weight.add_(randn(8, 8))
        update()
        yield flatten_parameters(average)


@scenario("numpy|random")
def test_mixup_draws_on_the_host(wrap):
    mixup = require("timm.data").Mixup(num_classes=4)
    fast = wrap(lambda images, labels: mixup(images.clone(), labels))
    yield from repeat(fast, create_images(), torch.tensor([0, 3], device=get_device()))


@scenario(grad=True, max_captures=2)
def test_cosine_scheduler(wrap):
    model = create_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
    schedule = require("timm.scheduler").CosineLRScheduler(optimizer, 10, warmup_t=2)
    step = wrap(create_step(model, optimizer))
    for epoch in range(10):
        schedule.step(epoch + 1)
        yield step(randn()), flatten_parameters(model)


# Lightning


@scenario()
def test_hyperparameter_changed(wrap):
    fast = wrap(model := create_lightning_module())
    for model.hparams.scale in 1.0, 3.0:
        yield from repeat(fast)


@scenario(max_captures=1)
def test_validation_outputs_collected_and_cleared(wrap):
    model = create_lightning_module()
    step = wrap(model.validation_step)
    for _ in range(2):
        list(repeat(step))
        yield copy.copy(model.outputs)
        model.outputs.clear()


@scenario()
def test_precision_changed(wrap):
    yield from repeat(fast := wrap(model := create_lightning_module()))
    model.double()
    yield from repeat(fast)


@scenario(grad=True)
def test_backbone_frozen_by_finetuning(wrap):
    model = create_lightning_module()
    model.network.insert(1, nn.BatchNorm1d(8, device=get_device()))
    step = wrap(create_step(model, torch.optim.SGD(model.parameters(), 0.1)))
    yield from repeat(step)
    require("lightning.pytorch.callbacks").BaseFinetuning.freeze(model.network[:2], train_bn=False)
    yield from repeat(step)
    yield model.state_dict()


@scenario("_update_count|host")
def test_metric_counts_its_updates(wrap):
    metric = require("torchmetrics").MeanSquaredError().to(get_device())
    update = wrap(lambda x: metric.update(x, x * 2))
    list(repeat(update, count=6))
    yield metric.compute(), metric.update_count
