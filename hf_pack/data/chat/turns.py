"""Each reply in the context that it will have at inference: the generation prompt, and then the reply as a last turn.

A template may hide a reply's reasoning once the user has spoken again, so no single text holds all that was generated:

    Q1 <think>R1</think> A1
    Q1 A1 Q2 <think>R2</think> A2

Where one such text continues the one before it, they are one sequence.
"""

import re

from hf_pack.data.chat.messages import REASONING, Message, Tools, is_target, with_reasoning
from hf_pack.data.chat.replies import Replies, Span
from hf_pack.data.chat.template import TOOLS, USER, Refusal, Template, calling
from hf_pack.data.chat.tracing import Kind, Stretch, Trace
from hf_pack.data.notes import Note

_OPENED = re.compile(r"<think>\s*\Z")
_CLOSED = re.compile(r"(<think>\s*)?</think>\s*\Z")
_OPENING = re.compile(r"\A\s*<think>\s*")
_EMPTY = re.compile(r"\A\s*(<think>)?\s*</think>\s*")


def separate_turns(whole: Trace) -> tuple[list[tuple[str, list[Span]]], Note]:
    sequences: list[tuple[str, list[Span]]] = []
    notes, messages = Note(0), whole.messages
    for at in (at for at, message in enumerate(messages) if is_target(message)):
        try:
            prompt, reply, own = _generation(whole.template, messages[: at + 1], whole.tools)
        except Refusal:  # a greeting, where the template renders nothing until the user has spoken
            start, end = Replies(whole).find(at).spans[0]
            lost = any(turn == at for turn, _ in whole.lost)
            prompt, reply, own = whole.text[:start], whole.text[start:end], Note.LEFT_OUT if lost else Note(0)
        spans = sequences.pop()[1] if sequences and prompt.startswith(sequences[-1][0]) else []
        sequences.append((prompt + reply, [*spans, (len(prompt), len(prompt) + len(reply))]))
        notes |= own
    return sequences, notes


def _generation(template: Template, messages: list[Message], tools: Tools) -> tuple[str, str, Note]:
    """The prompt for the last message, and what the model makes of it. What the template drops is written back."""
    *history, message = messages
    trace = Trace(template, messages, tools)
    lost = {kind for kind in Kind if Stretch(len(history), kind) in trace.lost}
    thought = message.get(REASONING[0]) if Kind.REASONING in lost else None
    inline = "</think>" in message["content"]
    content = message["content"] if Kind.TEXT in lost or (Kind.REASONING in lost and inline) else None
    stand_in = f"{trace.key}text"
    if thought or content:
        bare = with_reasoning(message, None) if thought else message
        bare = bare | {"content": "" if "tool_calls" in message else stand_in} if content else bare
        trace = Trace(template, [*history, bare], tools)
    prompt, reply, unmatched = _last_turn(trace)

    if written_thought := bool(thought or (content and inline)):
        reply = _EMPTY.sub("", reply)
    if content:
        reply = reply.replace(stand_in, content) if stand_in in reply else f"{content}\n{reply}"
    if thought:
        opening, closing = _reasoning_frame(template)
        reply = opening + thought.strip() + closing + reply

    if _OPENED.search(prompt):  # the prompt has opened a thought, which the reply has to close
        reply = _OPENING.sub("", reply)
        return prompt, reply if "</think>" in reply else f"\n</think>\n\n{reply}", Note(0)
    if (inline or message.get(REASONING[0])) and (unmatched or (written_thought and _CLOSED.search(prompt))):
        prompt = prompt.removesuffix(unmatched)
        return _CLOSED.sub("", prompt) if written_thought else prompt, reply, Note.THINKING_OFF
    return prompt, reply, Note(0)


def _last_turn(trace: Trace) -> tuple[str, str, str]:
    """The prompt, the reply with a stop token, and the end of the prompt that a finished turn does not have."""
    template, (*history, message) = trace.template, trace.messages
    spans, stops, unmatched = Replies(trace).find(len(history))
    if len(spans) > 1:
        raise ValueError("separate_turns needs each tool result in a message of its own, with the role 'tool'.")
    (start, end), stop = spans[0], template.stops.call if "tool_calls" in message else template.stops.reply
    prompt = template.render(history, trace.tools, prompt=True) if history and template.prompts else trace.text[:start]
    return prompt, trace.text[start:end] + ("" if stops else stop or ""), unmatched if template.prompts else ""


def _reasoning_frame(template: Template) -> tuple[str, str]:
    """The template's own, if it has one that it uses beside calls only."""
    try:
        plain, reasoned = (template.render([USER, with_reasoning(calling(""), own)], TOOLS) for own in (None, "probe"))
    except Refusal:
        plain = reasoned = ""
    start = len(template.common_start(plain, reasoned))
    opening, found, closing = reasoned[start:].removesuffix(plain[start:]).partition("probe")
    framed = found and opening.strip() and reasoned.endswith(plain[start:])
    return (opening, closing) if framed else ("<think>\n", "\n</think>\n\n")
