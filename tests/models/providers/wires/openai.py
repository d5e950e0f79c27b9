import json
from base64 import b64decode

from treadle import OpenAI

from . import KEY, Heard, Wire, sse


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def fragment(index, id=None, **function):
    return delta(tool_calls=[{"index": index, "id": id, "function": function}])


def hear(heard, content):
    for part in [{"text": content}] if isinstance(content, str) else content:
        if url := part.get("image_url"):
            url = url if isinstance(url, str) else url["url"]
            heard.images.append(b64decode(url.removeprefix("data:image/png;base64,")))
        elif part["text"]:
            heard.texts.append(part["text"])


class OpenAIChat(Wire):
    llama_cpp_speaks_it = True

    def llm(self, url, model="m", **options):
        return OpenAI(model, api_base=f"{url}/v1", api_key=KEY, **options)

    def events(self, texts, calls, truncated):
        chunks = [delta(reasoning="Hm."), *(delta(content=text) for text in texts)]
        for index, (name, arguments) in enumerate(calls):
            chunks.append(fragment(index, f"call_{index}", name=name, arguments=arguments[:3]))
            chunks.append(fragment(index, arguments=arguments[3:]))
        chunks.append(delta("length" if truncated else "stop"))
        usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}
        return [*map(sse, chunks), sse(usage) + b"data: [DONE]\n\n"]

    def error(self, status, message):
        return {"error": {"message": message}}

    def heard(self, body):
        heard, names = Heard(), {}
        for message in body["messages"]:
            if message["role"] == "tool":
                heard.results.append((names[message["tool_call_id"]], message["content"]))
                continue
            hear(heard, message["content"])
            for call in message.get("tool_calls", ()):
                name = names[call["id"]] = call["function"]["name"]
                heard.calls.append((name, json.loads(call["function"]["arguments"])))
        heard.tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        heard.schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        heard.max_tokens, heard.temperature = body.get("max_tokens"), body.get("temperature")
        return heard


class OpenAIResponses(Wire):
    llama_cpp_speaks_it = True
    error = OpenAIChat.error

    def llm(self, url, model="gpt-5.5", **options):
        return OpenAI(model, api_base=f"{url}/v1", api_key=KEY, **options)

    def events(self, texts, calls, truncated):
        output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}]
        if texts:
            content = [{"type": "output_text", "text": "".join(texts), "annotations": []}]
            output.append({"type": "message", "id": "m_1", "role": "assistant", "content": content})
        for index, (name, arguments) in enumerate(calls):
            call = {"call_id": f"call_{index}", "name": name, "arguments": arguments}
            output.append({"type": "function_call", "id": f"fc_{index}", **call})
        status = "incomplete" if truncated else "completed"
        usage = {"input_tokens": 9, "output_tokens": 2}
        response = {"status": status, "output": output, "usage": usage}
        written = [
            event
            for item in output[1 + bool(texts) :]
            for event in (
                {"type": "response.output_item.added", "item": item | {"arguments": ""}},
                {
                    "type": "response.function_call_arguments.delta",
                    "item_id": item["id"],
                    "delta": item["arguments"][:3],
                },
            )
        ]
        events = [
            {"type": "response.reasoning_summary_text.delta", "delta": "Hm."},
            *({"type": "response.output_text.delta", "delta": text} for text in texts),
            *written,
            {"type": "response.output_item.done", "item": output[-1]},
            {"type": f"response.{status}", "response": response},
        ]
        return [sse(event, named=True) for event in events]

    def heard(self, body):
        heard, names = Heard(), {}
        for item in body["input"]:
            if item["type"] == "message":
                hear(heard, item["content"])
            elif item["type"] == "function_call":
                names[item["call_id"]] = item["name"]
                heard.calls.append((item["name"], json.loads(item["arguments"])))
            elif item["type"] == "function_call_output":
                hear(result := Heard(images=heard.images), item["output"])
                heard.results.append((names[item["call_id"]], *result.texts))
        heard.tools = [tool["name"] for tool in body.get("tools", ())]
        heard.schema = body.get("text", {}).get("format", {}).get("schema")
        heard.max_tokens, heard.temperature = body.get("max_output_tokens"), body.get("temperature")
        return heard
