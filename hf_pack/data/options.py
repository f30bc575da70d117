"""`DataOptions` are what was asked for. A `DatasetSpec` is how one dataset is read, decided from its first records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_pack.core.options import PackingOptions
from hf_pack.core.traits import Traits
from hf_pack.data.chat.messages import spells_turns
from hf_pack.data.chat.render import Chat
from hf_pack.data.chat.template import TemplateSource
from hf_pack.data.images import Images, folders_of, has_image_parts
from hf_pack.data.images.processing import Processing
from hf_pack.data.labels import class_names, knows
from hf_pack.data.parse import LABELS, TARGET_MASKS, is_tokenised
from hf_pack.data.records import BadExample, Data, Record, is_of_datasets
from hf_pack.data.shapes import Columns, Unread, normal_name

if TYPE_CHECKING:
    from hf_pack.data.schemas import Schema

NO_PROCESSOR = (
    "The data has images, which need the model's processor. Pass AutoProcessor.from_pretrained(...) in the place of "
    "the tokenizer."
)


@dataclass(frozen=True)
class DataOptions:
    schema: "Schema"
    tokenizer: PreTrainedTokenizerBase | None = None
    columns: Columns = field(default_factory=Columns)  # those that the user has named
    max_length: int | None = None
    overlong: str = "auto"
    completion_only: bool = True
    pair_format: str = "auto"
    progress: bool = True
    transforms: tuple[Callable[[Record], Record], ...] = ()  # the user's, applied to each record first
    assistant_only: bool | None = None  # for conversations, in place of `completion_only`
    chat_template: TemplateSource | None = None  # None: the tokenizer's
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    separate_turns: bool | None = None
    date: str | None = None  # of the run's start, for a template that writes today's
    one_of_several: bool = False  # the named columns may be meant for another dataset
    saved_stops: tuple[int, ...] = ()  # where the saved model will stop; the first follows a reply that ends otherwise
    evaluates: bool = False
    joins_prompts: bool = False  # a text in the column `prompt` goes through no template, as in TRL
    as_before_0_4: bool = False  # a run that is resumed keeps the defaults that it began with
    processor: ProcessorMixin | None = None
    fetches_images: bool = False

    @classmethod
    def of(
        cls, options: PackingOptions, schema: "Schema", reader: PreTrainedTokenizerBase | ProcessorMixin | None
    ) -> "DataOptions":
        kwargs = options.chat_template_kwargs
        return cls(
            schema,
            tokenizer_of(reader),
            named_columns(options),
            max_length=options.max_length,
            overlong=options.overlong,
            completion_only=options.completion_only_loss,
            pair_format=options.pair_format,
            template_kwargs=dict(kwargs) if isinstance(kwargs, dict) else {},
            separate_turns=options.separate_turns,
            processor=reader if hasattr(reader, "image_processor") else None,
            fetches_images=options.fetch_image_urls,
        )

    @property
    def template(self) -> TemplateSource | None:
        return self.chat_template or getattr(self.tokenizer, "chat_template", None)

    def transformed(self, record: Record) -> Record:
        """An example keeps its weight, unless a transform gives it another."""
        for transform in self.transforms:
            weight = {name: record[name] for name in record if name == self.schema.weight_column}
            record = {**weight, **transform(record)}
        return record


@dataclass(frozen=True)
class DatasetSpec:
    options: DataOptions
    schema: "Schema"  # that of the options, fitted to this dataset
    unused_columns: tuple[str, ...]
    running_text: bool  # a long example may be split anywhere
    labelled: bool = False  # it came as tokens with their labels
    # The rest is for raw records.
    columns: Columns = field(default_factory=Columns)
    passed_on: tuple[str, ...] = ()  # columns that stay beside the tokens
    unread: Unread = field(default_factory=Unread)
    completion_only: bool = True
    templates_prompts: bool = False  # a prompt that is a text becomes a user's turn
    has_turns: bool = False  # the first record holds messages
    padded: tuple[str, ...] = ()  # columns whose objects Arrow has filled with nulls
    class_names: tuple[str, ...] = ()  # what the dataset says that its label indices stand for
    images: Images | None = None

    @classmethod
    def of(
        cls,
        options: DataOptions,
        record: object,
        sample: Sequence[Record] = (),
        *,
        dataset: Data = None,
        with_images: bool = False,
    ) -> "DatasetSpec":
        """`record` has every column. A `sample` shows which have a value per token, and `dataset` has their types.

        It may be `with_images` inside messages, though that record has none.
        """
        if not isinstance(record, Mapping):
            raise ValueError(f"An example must be a dict such as {{'text': ...}}, not a {type(record).__name__}.")
        schema = options.schema
        if schema.weight_column not in record:
            schema = replace(schema, weight_column=None)
        if is_tokenised(record):
            return _of_tokenised(options, schema.fitted_to(sample), record)
        schema = replace(schema, unlabelled_id=None)  # the collator would not have taken raw records
        spec = _of_raw(options, schema, record, dataset=dataset, with_images=with_images)
        return _as_before_0_4(spec) if options.as_before_0_4 else spec

    @property
    def raw(self) -> bool:
        """Its records have yet to be tokenised."""
        return bool(self.columns.names())

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.options.tokenizer

    @property
    def traits(self) -> Traits:
        return self.schema.traits

    @property
    def templated(self) -> bool:
        return bool(self.has_turns or (self.columns.prompt and self.templates_prompts)) and not self.columns.text

    @cached_property
    def chat(self) -> Chat:
        """A head scores a conversation as the template shows it, also at inference, as an LM did up to 0.3.0."""
        options = self.options
        may_separate = self.traits.causal and not options.as_before_0_4
        separate = options.separate_turns if may_separate else bool(options.separate_turns)
        ways = {"trains_all": not self.completion_only, "with_images": self.images is not None}
        return Chat(self.tokenizer, options.template, separate, date=options.date, **ways)

    def with_columns(self, **parts: Any) -> "DatasetSpec":
        return replace(self, columns=replace(self.columns, **parts))

    def describe(self) -> str:
        names = ", ".join(self.columns.names())
        if not self.traits.causal or self.columns.text:
            return names
        form = "through the chat template" if self.templated else "joined"
        return f"{names}; {form}; the loss is on {'the replies' if self.completion_only else 'all tokens'}"


def _of_tokenised(options: DataOptions, schema: "Schema", record: Record) -> DatasetSpec:
    schema.refuse_unpackable(record, schema.traits.uncarried)
    if not options.as_before_0_4:
        used = {name: record[name] for name in record if name not in options.columns.unused}
        schema.check_tokenised(used, options.tokenizer)
    labelled = any(name in record for name in (*LABELS, *TARGET_MASKS))
    return DatasetSpec(
        options,
        schema,
        unused_columns=tuple(name for name in record if not schema.reads(name)),
        running_text=schema.models_text and not schema.grouped and not (labelled and options.as_before_0_4),
        labelled=labelled,
    )


def _of_raw(options: DataOptions, schema: "Schema", record: Record, *, dataset: Data, with_images: bool) -> DatasetSpec:
    named = options.columns.among(record) if options.one_of_several else options.columns
    columns, images = schema.recognise(record, named), None
    if schema.takes_images and (with_images or columns.images or any(map(has_image_parts, columns.values(record)))):
        if getattr(options.processor, "image_token", None) is None:
            raise ValueError(NO_PROCESSOR)
        assert schema.traits.sight is not None
        images = Images(Processing(options.processor, schema.traits.sight), folders_of(dataset), options.fetches_images)
        options = replace(options, chat_template=options.processor.chat_template or options.chat_template)  # type: ignore[union-attr]
    if options.tokenizer is None:
        raise ValueError(f"The columns {list(record)} hold no input_ids. Pass a tokenizer as processing_class.")
    if schema.traits.causal and not named.text and spells_turns(record.get(columns.text or "")):
        raise BadExample(
            0,
            f"its {columns.text!r} holds a conversation's turns. To read them so, set messages_column="
            f"{columns.text!r}; to train on that text, text_column={columns.text!r}.",
        )
    others = [name for name in record if name not in columns.names()]
    passed_on = tuple(name for name in others if name == schema.weight_column or schema.carries(name))
    unused = tuple(name for name in others if name not in passed_on)
    teaches_replies = (schema.models_text and not columns.text) or schema.traits.has_decoder
    assistant_only = options.assistant_only if columns.messages else None
    prompts = [record.get(name or "") for name in (columns.prompt, columns.chosen)]
    classes = class_names(dataset, columns.label)
    return DatasetSpec(
        options,
        schema,
        unused_columns=unused,
        running_text=schema.models_text and not schema.grouped and bool(columns.text) and not columns.text_pair,
        columns=columns,
        passed_on=passed_on,
        unread=Unread.of(unused, named, teaches_replies),
        completion_only=options.completion_only if assistant_only is None else assistant_only,
        templates_prompts=_templates_prompts(options, columns),
        has_turns=bool(columns.messages) or any(map(_holds_turns, prompts)),
        padded=tuple(name for name in _padded_columns(dataset) if name in columns.names()),
        class_names=classes if knows(schema.traits, classes) else (),
        images=images,
    )


def _templates_prompts(options: DataOptions, columns: Columns) -> bool:
    if options.pair_format != "auto":
        return options.pair_format == "chat"
    return bool(options.template) and not (options.joins_prompts and normal_name(columns.prompt or "") == "prompt")


def _holds_turns(value: object) -> bool:
    return isinstance(value, list | Mapping) or spells_turns(value)


def _padded_columns(dataset: Data) -> tuple[str, ...]:
    if not is_of_datasets(dataset):
        return ()
    from hf_pack.data.files.cache import padded_columns

    return padded_columns(getattr(dataset, "features", None))


def _as_before_0_4(spec: DatasetSpec) -> DatasetSpec:
    """Releases up to 0.3.0 read fewer columns, and passed over the rest."""
    columns = spec.columns
    return replace(spec, unread=Unread()).with_columns(
        lead=None,
        context=columns.context if normal_name(columns.prompt or "") in ("instruction", "question") else None,
        system=columns.system if normal_name(columns.system or "") == "system" else None,
        reasoning=None,
        tools=columns.tools if spec.templated else None,
    )


def tokenizer_of(reader: PreTrainedTokenizerBase | ProcessorMixin | None) -> PreTrainedTokenizerBase | None:
    return getattr(reader, "tokenizer", reader)


def named_columns(options: PackingOptions) -> Columns:
    parts = ("text", "text_pair", "prompt", "completion", "messages", "label")
    named = {part: getattr(options, f"{part}_column") for part in parts}
    return Columns(**named, images=options.image_column, unused=tuple(options.unused_columns or ()))
