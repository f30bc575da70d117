"""Tiny vision-language models with their real processors, and each example alone through both."""

import sys
from functools import cache, wraps
from importlib import import_module
from unittest import mock

import numpy as np
import tiny
import torch
import torch.nn.functional as F
import transformers as T
from PIL import Image

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "idefics3", "smolvlm", "llava", "internvl"]
FAMILIES += ["mistral3", "paligemma"]
UNKNOWN = "llava_next"
TEMPLATE = (
    "<s>{% for message in messages %}<turn>{{ message.role[0] }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)
_NAMED = {
    "image_token": "<image>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "video_token": "<|video|>",
    "audio_token": "<audio>",
    "boa_token": "<boi>",
    "eoa_token": "<eoi>",
    "context_image_token": "<image>",
    "start_image_token": "<boi>",
    "end_image_token": "<eoi>",
}
_OTHERS = ["<turn>", "<fake_token_around_image>", "<global-img>", "[IMG_BREAK]", "[IMG_END]", "<end_of_utterance>"]
_OTHERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_WRITTEN = {"gemma3": "<boi>", **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5"], "<boi><image><eoi>")}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARE = {"size": {"height": 16, "width": 16}}
_AREA = {"size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}, "patch_size": 4}


def processor(family):
    tokenizer = tiny.tokenizer(specials=_OTHERS)
    tokenizer.add_special_tokens({"extra_special_tokens": list(_NAMED.values())}, replace_extra_special_tokens=False)
    tokenizer._set_model_specific_special_tokens(_NAMED)
    tokenizer.init_kwargs |= _NAMED
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    template = None if family == "paligemma" else TEMPLATE.replace("IMAGE", _WRITTEN.get(family, "<image>"))
    common, tiles = {"tokenizer": tokenizer, "chat_template": template}, {"size": {"longest_edge": 32}}
    tiles["max_image_size"] = {"longest_edge": 16}
    clip = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    llava = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    with mock.patch.object(T.ProcessorMixin, "check_argument_for_proper_class"):  # video would need torchvision
        match family:
            case "qwen2_5_vl":
                return T.Qwen2_5_VLProcessor(T.Qwen2VLImageProcessorPil(**_AREA), **common)
            case "qwen3_vl" | "qwen3_5":
                return T.Qwen3VLProcessor(T.Qwen2VLImageProcessorPil(**_AREA), **common)
            case "gemma3":
                return T.Gemma3Processor(T.Gemma3ImageProcessorPil(**_SQUARE), **common, image_seq_length=4)
            case "gemma4":
                images = T.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2)
                images.max_soft_tokens = 70
                return T.Gemma4Processor(None, images, video_processor=None, **common)
            case "idefics3" | "smolvlm":
                return T.Idefics3Processor(T.Idefics3ImageProcessorPil(**tiles), **common, image_seq_len=4)
            case "llava":
                return T.LlavaProcessor(T.CLIPImageProcessorPil(**clip), **common, **llava)
            case "llava_next":
                images = T.LlavaNextImageProcessorPil(**clip, image_grid_pinpoints=[[16, 32], [32, 16]])
                return T.LlavaNextProcessor(images, **common, **llava)
            case "internvl":
                images = T.GotOcr2ImageProcessorPil(**_SQUARE, max_patches=2)
                return T.InternVLProcessor(images, **common, image_seq_length=4)
            case "mistral3":
                images = T.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
                module = "transformers.models.pixtral.{}processing_pixtral".format  # which would import torchvision
                sys.modules.setdefault(module("image_"), sys.modules[type(images).__module__])
                return import_module(module("")).PixtralProcessor(
                    images, **common, patch_size=4, spatial_merge_size=2, image_token="<image>"
                )
            case "paligemma":
                images = T.SiglipImageProcessorPil(**_SQUARE)
                images.image_seq_length = 4
                with mock.patch.object(type(tokenizer), "add_tokens"):  # a thousand for locations
                    return T.PaliGemmaProcessor(images, **common)


@cache
def _ids():
    return processor("llava").tokenizer.get_vocab()


def config(family):
    ids = _ids()
    image, video, common = ids["<image>"], ids["<|video|>"], tiny.COMMON | tiny.GQA
    common |= {"vocab_size": len(ids), "max_position_embeddings": 512, "head_dim": 8}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    qwen = {"image_token_id": image, "video_token_id": video, "vision_start_token_id": ids["<boi>"]}
    visual = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 4}
    visual["out_hidden_size"] = 32
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    square = _VISION | {"image_size": 16, "patch_size": 4}
    llama = common | {"model_type": "llama"}
    match family:
        case "qwen2_5_vl":
            visual |= {"window_size": 16, "fullatt_block_indexes": [1]}
            return T.Qwen2_5_VLConfig(text_config=common | rope, vision_config=visual, **qwen)
        case "qwen3_vl":
            visual |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
            return T.Qwen3VLConfig(text_config=common | rope, vision_config=visual, **qwen)
        case "qwen3_5":
            rope["rope_parameters"]["partial_rotary_factor"] = 1.0
            visual["num_position_embeddings"] = 16
            return T.Qwen3_5Config(text_config=common | tiny.DELTA_NET | rope, vision_config=visual, **qwen)
        case "gemma3":
            text = common | windows | {"query_pre_attn_scalar": 8}
            vision = square | {"vision_use_head": False}
            return T.Gemma3Config(
                text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=image
            )
        case "gemma4":
            text = common | windows | {"global_head_dim": 8, "use_bidirectional_attention": "vision"}
            text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(ids)}
            vision = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
            vision["position_embedding_size"] = 64
            return T.Gemma4Config(text_config=text, vision_config=vision, image_token_id=image, video_token_id=video)
        case "idefics3" | "smolvlm":
            kind = T.Idefics3Config if family == "idefics3" else T.SmolVLMConfig
            return kind(text_config=llama, vision_config=square, image_token_id=image, scale_factor=2, pad_token_id=1)
        case "llava" | "llava_next":
            vision = square | {"model_type": "clip_vision_model", "patch_size": 8}
            parts = {"text_config": llama, "vision_config": vision, "image_token_index": image}
            if family == "llava":
                return T.LlavaConfig(**parts)
            return T.LlavaNextConfig(**parts, image_grid_pinpoints=[[16, 32], [32, 16]])
        case "internvl":
            text = common | {"model_type": "qwen2"}
            return T.InternVLConfig(text_config=text, vision_config=square, image_token_id=image, image_seq_length=4)
        case "mistral3":
            vision = square | {"model_type": "pixtral", "image_size": 32, "head_dim": 8}
            text = common | {"model_type": "mistral"}
            return T.Mistral3Config(text_config=text, vision_config=vision, image_token_index=image)
        case "paligemma":
            vision = square | {"model_type": "siglip_vision_model", "patch_size": 8, "vision_use_head": False}
            text = common | windows | {"model_type": "gemma2", "query_pre_attn_scalar": 8}
            sizes = {"projection_dim": 32, "hidden_size": 32}
            return T.PaliGemmaConfig(text_config=text, vision_config=vision, image_token_index=image, **sizes)


def model(family):
    torch.manual_seed(0)
    settings = config(family)
    settings.tie_word_embeddings = settings.text_config.tie_word_embeddings = False  # or it would only repeat a token
    result = T.AutoModelForImageTextToText.from_config(settings, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in result.named_parameters():
            if parameter.ndim > 1 or name.endswith("bias"):
                parameter.normal_(std=0.2)
    result.generation_config.update(eos_token_id=tiny.EOS, pad_token_id=tiny.PAD)
    return result


def image(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def records(family):
    """Questions on one image and on one that differs in a corner; two images, one that comes late, and none."""
    first, other, corner = image(0), image(1, (16, 32)), image(0)
    corner.paste((0, 0, 0), (4, 0, 10, 6))
    asked = [
        ([first], "<image>What is it?", "A tide."),
        ([other], "<image>What is it?", "A chart"),
        ([first], "<image>What is that?", "Sea"),
        ([], "No image here?", "None."),
        ([corner], "<image>What is it?", "A rock."),
        ([other, first], "<image> or <image>?", "Both"),
        ([first], "<image>Why?", "The moon."),
        ([first], "Look at <image>", "Yes"),
    ]
    return [
        {"images": images, "question": question, "answer": answer}
        for images, question, answer in asked
        if images or family != "paligemma"
    ]


def messages(record):
    pieces = record["question"].replace("<image>", "\0<image>\0").split("\0")
    parts = [{"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces if piece]
    reply = [{"type": "text", "text": record["answer"]}]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]


def processed(reader, record, prompt_only=False):
    """What the processor returns for one record, with labels on the answer."""
    options = {"images": [record["images"]] if record["images"] else None, "add_special_tokens": False}
    options["return_tensors"] = "pt"
    if reader.chat_template is None:
        inputs = dict(reader(text=[record["question"]], suffix=None if prompt_only else [record["answer"]], **options))
        return {name: values for name, values in inputs.items() if name != "labels" or not prompt_only}
    turns = messages(record)[: 1 if prompt_only else None]
    inputs = dict(reader(text=[reader.apply_chat_template(turns, add_generation_prompt=prompt_only)], **options))
    if not prompt_only:
        inputs["labels"] = inputs["input_ids"].clone()
        inputs["labels"][:, : -len(record["answer"]) - 1] = -100
    return inputs


def padded(reader, some, side="right"):
    """A batch as the processor makes it."""
    options = {"add_special_tokens": False, "return_tensors": "pt", "padding": True, "padding_side": side}
    options["images"] = [record["images"] for record in some]
    if reader.chat_template is None:
        return dict(reader(text=[one["question"] for one in some], suffix=[one["answer"] for one in some], **options))
    batch = dict(reader(text=[reader.apply_chat_template(messages(record)) for record in some], **options))
    left = batch["attention_mask"].flip(1).cumsum(1).flip(1) * batch["attention_mask"]
    answers = torch.tensor([len(record["answer"]) + 1 for record in some])[:, None]
    return batch | {"labels": batch["input_ids"].where((left > 0) & (left <= answers), -100)}


def summed_loss(model, inputs):
    logits = model(**{name: values for name, values in inputs.items() if name != "labels"}).logits[0]
    return F.cross_entropy(logits[:-1].float(), inputs["labels"][0, 1:], reduction="sum")


def mean_loss(model, examples):
    targets = sum(int((inputs["labels"][0, 1:] != -100).sum()) for inputs in examples)
    return sum(summed_loss(model, inputs) for inputs in examples) / targets


def watch_tower(model):
    """A list that gets the number of tokens of each call of the tower."""
    calls, backbone = (
        [],
        next(part for part in model.modules() if "get_image_features" in vars(type(part)) and part is part.base_model),
    )
    stock = backbone.get_image_features

    def counted(*args, **kwargs):
        output = stock(*args, **kwargs)
        calls.append(sum(part.shape[:-1].numel() for part in output.pooler_output))
        return output

    backbone.get_image_features = wraps(stock)(counted)
    return calls
