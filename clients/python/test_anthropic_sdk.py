"""The anthropic Python SDK against k3-mini."""

import unittest
from typing import ClassVar

import anthropic
from anthropic.types import ToolParam
from serving import (
    GREETING,
    GREETING_REASONING,
    MODEL,
    WEATHER,
    WEATHER_DESCRIPTION,
    WEATHER_REPORT,
    WEATHER_SCHEMA,
    Person,
    serve,
    user,
)

KEY = "a key"
WEATHER_TOOL: ToolParam = {"name": "get_weather", "description": WEATHER_DESCRIPTION, "input_schema": WEATHER_SCHEMA}


class AnthropicSdk(unittest.TestCase):
    client: ClassVar[anthropic.Anthropic]

    @classmethod
    def setUpClass(cls) -> None:
        url = cls.enterClassContext(serve("--api-key", KEY, "--context", "1000"))
        # A retry would hide a failed request.
        cls.client = cls.enterClassContext(anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=120))

    def test_message(self) -> None:
        message = self.client.messages.create(model=MODEL, max_tokens=200, messages=user("Hello!"))
        thinking, text = message.content
        assert thinking.type == "thinking" and text.type == "text"
        self.assertEqual(
            (thinking.thinking, text.text, message.stop_reason), (GREETING_REASONING, GREETING, "end_turn")
        )
        self.assertEqual(message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0), 86)
        self.assertEqual(self.client.messages.count_tokens(model=MODEL, messages=user("Hello!")).input_tokens, 86)

    def test_tool_loop_with_stream_helper(self) -> None:
        messages = user("What's the weather in Oslo?")
        with self.client.messages.stream(
            model=MODEL, max_tokens=200, messages=messages, tools=[WEATHER_TOOL]
        ) as stream:
            first = stream.get_final_message()
        call = first.content[-1]
        assert call.type == "tool_use"
        self.assertEqual((first.stop_reason, call.name, call.input), ("tool_use", "get_weather", {"city": "Oslo"}))

        result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        with self.client.messages.stream(
            model=MODEL, max_tokens=200, messages=messages, tools=[WEATHER_TOOL]
        ) as stream:
            self.assertEqual("".join(stream.text_stream), WEATHER_REPORT)
            second = stream.get_final_message()
        self.assertGreater(second.usage.cache_read_input_tokens or 0, first.usage.input_tokens)

        messages += [{"role": "assistant", "content": second.content}, *user("Hello!")]
        third = self.client.beta.messages.create(model=MODEL, max_tokens=200, messages=messages)
        self.assertEqual(third.stop_reason, "end_turn")

    def test_parse(self) -> None:
        message = self.client.messages.parse(
            model=MODEL, max_tokens=200, messages=user("Bob is 41 and lives in Leeds."), output_format=Person
        )
        self.assertEqual(message.parsed_output, Person(name="Bob", age=41, city="Leeds"))

    def test_errors(self) -> None:
        with self.assertRaisesRegex(anthropic.BadRequestError, r"prompt is too long: \d+ tokens > 999 maximum"):
            self.client.messages.create(model=MODEL, max_tokens=1, messages=user("1 " * 600))
        with self.assertRaisesRegex(anthropic.AuthenticationError, "authentication_error"):
            self.client.with_options(api_key="wrong").messages.create(model=MODEL, max_tokens=1, messages=user("Hi"))
