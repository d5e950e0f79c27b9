import re
from base64 import b64decode

from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from treadle import Anthropic

from . import KEY, Heard, Wire, sse

EVENT = TypeAdapter(RawMessageStreamEvent)


def block(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def message(events, stop, **usage):
    usage = {"input_tokens": 9, "output_tokens": 1, **usage}
    start = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [
        {"type": "message_start", "message": {**start, "usage": usage}},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]
    return [sse(event, named=True) for event in events if EVENT.validate_python(event)]


class AnthropicMessages(Wire):
    llama_cpp_speaks_it = True

    def llm(self, url, model="m", **options):
        return Anthropic(model, base_url=url, api_key=KEY, **options)

    def events(self, texts, calls, truncated):
        events = block(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": "sealed"},
        )
        deltas = [{"type": "text_delta", "text": text} for text in texts]
        events += block(1, {"type": "text", "text": ""}, *deltas)
        for index, (name, arguments) in enumerate(calls, 2):
            start = {"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": {}}
            halves = arguments[:3], arguments[3:]
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
            events += block(index, start, *deltas)
        return message(events, "max_tokens" if truncated else "tool_use" if calls else "end_turn")

    def error(self, status, message):
        return {"type": "error", "error": {"type": "api_error", "message": message}}

    def heard(self, body):
        heard, names = Heard(texts=[body["system"]] if "system" in body else []), {}
        for part in (part for turn in body["messages"] for part in turn["content"]):
            if part["type"] == "text":
                heard.texts.append(part["text"])
            elif part["type"] == "image":
                heard.images.append(b64decode(part["source"]["data"]))
            elif part["type"] == "tool_use":
                assert re.fullmatch(r"[\w-]+", part["id"]) and part["id"] not in names
                names[part["id"]] = part["name"]
                heard.calls.append((part["name"], part["input"]))
            elif part["type"] == "tool_result":
                heard.results.append((names[part["tool_use_id"]], part["content"][0]["text"]))
                heard.images += [b64decode(each["source"]["data"]) for each in part["content"][1:]]
        heard.tools = [tool["name"] for tool in body.get("tools", ())]
        heard.schema = body.get("output_config", {}).get("format", {}).get("schema")
        heard.max_tokens, heard.temperature = body["max_tokens"], body.get("temperature")
        return heard
