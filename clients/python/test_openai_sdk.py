"""The openai Python SDK against k3-mini."""

import json
import unittest
from typing import ClassVar

import openai
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam
from serving import (
    GREETING,
    GREETING_REASONING,
    MODEL,
    WEATHER,
    WEATHER_DESCRIPTION,
    WEATHER_REPORT,
    WEATHER_SCHEMA,
    Person,
    Place,
    serve,
    user,
)

WEATHER_TOOL: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {"name": "get_weather", "description": WEATHER_DESCRIPTION, "parameters": WEATHER_SCHEMA},
}
FLAT_WEATHER_TOOL: FunctionToolParam = {
    "type": "function",
    "name": "get_weather",
    "description": WEATHER_DESCRIPTION,
    "parameters": WEATHER_SCHEMA,
    "strict": None,
}


class OpenAiSdk(unittest.TestCase):
    client: ClassVar[openai.OpenAI]

    @classmethod
    def setUpClass(cls) -> None:
        url = cls.enterClassContext(serve()) + "/v1"
        # A retry would hide a failed request.
        cls.client = cls.enterClassContext(openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=120))

    def test_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], [MODEL])

    def test_chat(self) -> None:
        reply = self.client.chat.completions.create(model=MODEL, messages=user("Hello!"))
        [choice] = reply.choices
        self.assertEqual((choice.message.content, choice.finish_reason), (GREETING, "stop"))
        self.assertEqual(choice.message.to_dict()["reasoning_content"], GREETING_REASONING)
        assert reply.usage
        self.assertEqual((reply.usage.prompt_tokens, reply.usage.completion_tokens), (86, 38))

    def test_stream(self) -> None:
        *chunks, last = self.client.chat.completions.create(
            model=MODEL, messages=user("Repeat this: 你好 🙂 café"), stream=True, stream_options={"include_usage": True}
        )
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual(choices[0].delta.role, "assistant")
        self.assertEqual("".join(choice.delta.content or "" for choice in choices), "你好 🙂 café")
        self.assertEqual([choice.finish_reason for choice in choices if choice.finish_reason], ["stop"])
        assert last.usage
        self.assertEqual((last.choices, last.usage.prompt_tokens, last.usage.completion_tokens), ([], 102, 38))

    def test_stream_helper(self) -> None:
        with self.client.chat.completions.stream(model=MODEL, messages=user("Hello!")) as stream:
            deltas = [event.delta for event in stream if event.type == "content.delta"]
            message = stream.get_final_completion().choices[0].message
        self.assertEqual(("".join(deltas), message.content), (GREETING, GREETING))
        self.assertEqual(message.to_dict()["reasoning_content"], GREETING_REASONING)

    def test_tool_loop(self) -> None:
        messages = user("What's the weather in Oslo?")
        first = self.client.chat.completions.create(model=MODEL, messages=messages, tools=[WEATHER_TOOL])
        self.assertEqual(first.choices[0].finish_reason, "tool_calls")
        [call] = first.choices[0].message.tool_calls or []
        assert call.type == "function"
        self.assertEqual((call.function.name, json.loads(call.function.arguments)), ("get_weather", {"city": "Oslo"}))

        messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
        second = self.client.chat.completions.create(model=MODEL, messages=messages, tools=[WEATHER_TOOL])
        self.assertEqual((second.choices[0].message.content, second.choices[0].finish_reason), (WEATHER_REPORT, "stop"))
        assert first.usage and second.usage and second.usage.prompt_tokens_details
        # The reply came back as it was generated, so its state is reused along with the prompt's.
        self.assertGreater(second.usage.prompt_tokens_details.cached_tokens or 0, first.usage.prompt_tokens)

    def test_tool_loop_with_stream_helper(self) -> None:
        """The helper's reply carries `parsed`, `parsed_arguments` and `index`, which all go back to the server."""
        tools = [openai.pydantic_function_tool(Place, name="get_weather", description="Get the weather for a city.")]
        messages = user("What's the weather in Oslo?")
        with self.client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        [call] = message.tool_calls or []
        self.assertEqual(call.function.parsed_arguments, Place(city="Oslo"))

        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
        with self.client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            self.assertEqual(stream.get_final_completion().choices[0].message.content, WEATHER_REPORT)

    def test_parse(self) -> None:
        messages = user("Bob is 41 and lives in Leeds.")
        reply = self.client.chat.completions.parse(model=MODEL, messages=messages, response_format=Person)
        self.assertEqual(reply.choices[0].message.parsed, Person(name="Bob", age=41, city="Leeds"))
        messages += [reply.choices[0].message.model_dump(), *user("Hello!")]
        self.assertTrue(self.client.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content)

    def test_completion(self) -> None:
        reply = self.client.completions.create(model=MODEL, prompt="def fibonacci(n):\n", max_tokens=48, stop="\n\n")
        body = "    a, b = 0, 1\n    for _ in range(n):\n        a, b = b, a + b\n    return a"
        self.assertEqual([(choice.text, choice.finish_reason) for choice in reply.choices], [(body, "stop")])

    def test_error(self) -> None:
        with self.assertRaises(openai.BadRequestError) as raised:
            self.client.chat.completions.create(model=MODEL, messages=user("Hello!"), n=2)
        self.assertEqual((raised.exception.type, raised.exception.param), ("invalid_request_error", "n"))

    def test_unknown_model(self) -> None:
        with self.assertRaises(openai.NotFoundError) as raised:
            self.client.chat.completions.create(model="other", messages=user("Hello!"), stream=True)
        self.assertEqual((raised.exception.code, raised.exception.param), ("model_not_found", "model"))

    def test_response(self) -> None:
        response = self.client.responses.create(model=MODEL, input="Hello!")
        self.assertEqual((response.status, response.output_text), ("completed", GREETING))
        assert response.usage and response.output[0].type == "reasoning"
        self.assertEqual(response.output[0].summary[0].text, GREETING_REASONING)
        count = self.client.responses.input_tokens.count(model=MODEL, input="Hello!")
        self.assertEqual((count.input_tokens, response.usage.input_tokens), (86, 86))

    def test_response_tool_loop_with_stream_helper(self) -> None:
        items = user("What's the weather in Oslo?")
        with self.client.responses.stream(model=MODEL, input=items, tools=[FLAT_WEATHER_TOOL]) as stream:
            first = stream.get_final_response()
        call = first.output[-1]
        assert call.type == "function_call"
        self.assertEqual((call.name, json.loads(call.arguments)), ("get_weather", {"city": "Oslo"}))

        items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}]
        with self.client.responses.stream(model=MODEL, input=items, tools=[FLAT_WEATHER_TOOL]) as stream:
            deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
            second = stream.get_final_response()
        self.assertEqual(("".join(deltas), second.output_text), (WEATHER_REPORT, WEATHER_REPORT))
        assert first.usage and second.usage
        self.assertGreaterEqual(second.usage.input_tokens_details.cached_tokens, first.usage.total_tokens - 1)

        stored = self.client.responses.create(
            model=MODEL, previous_response_id=first.id, input=items[-1:], tools=[FLAT_WEATHER_TOOL]
        )
        self.assertEqual(stored.output_text, WEATHER_REPORT)

    def test_response_parse(self) -> None:
        items = user("Bob is 41 and lives in Leeds.")
        response = self.client.responses.parse(model=MODEL, input=items, text_format=Person)
        self.assertEqual(response.output_parsed, Person(name="Bob", age=41, city="Leeds"))
        items += [*response.output, *user("Hello!")]
        self.assertTrue(self.client.responses.create(model=MODEL, input=items).output_text)
