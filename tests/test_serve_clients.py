"""A two-turn tool loop with each real client, as its own guide writes it, against `jaxllm serve` on loopback.

The rigged model calls the tool when it is asked about an umbrella, and answers only once it has read the result.
"""

import asyncio
import json
import os

import pytest
import rigged
import serving

pytestmark = pytest.mark.slow

QUESTION, ANSWER = "Do I need an umbrella in Zürich?", "Take a coat."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    """The clients find it as they would for a user: by their variables."""
    folder = tmp_path_factory.mktemp("rigged")
    flags = ["--model", rigged.write(folder), "--port", 0, "--max-batch", 1, "--api-key", "key"]
    with serving.started(folder / "log", "jaxllm", "serve", *flags) as (_, url), pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LOGFIRE_"))
        ]:
            patch.delenv(name)
        variables = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "ANTHROPIC_BASE_URL": url.removesuffix("/v1")}
        for name, value in (variables | {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"} | NO_TELEMETRY).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def loop():
    """The Agents SDK keeps its connections from run to run, so they all need the same event loop."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def weather():
    """The tool. It must be called once, with the model's argument."""
    pytest.importorskip("anthropic", reason="needs the group clients")
    cities = []

    def weather(city: str) -> str:
        """Today's weather in a city."""
        cities.append(city)
        return "drizzle"

    yield weather
    assert cities == ["Zürich"]


streams = pytest.mark.parametrize("stream", [False, True])


@streams
def test_openai_chat(weather, stream):
    import openai

    def reply():
        if not stream:
            return client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
        with client.chat.completions.stream(model="any", messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0].message

    client, messages = openai.OpenAI(), serving.say(QUESTION)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
    first = reply()
    (call,) = first.tool_calls
    messages += [
        first,
        {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))},
    ]
    assert (first.reasoning_content, reply().content) == ("I need the weather.", ANSWER)


@streams
def test_openai_responses(weather, stream):
    import openai

    def reply():
        if not stream:
            return client.responses.create(model="any", input=items, tools=tools)
        with client.responses.stream(model="any", input=items, tools=tools) as events:
            return events.get_final_response()

    client, items = openai.OpenAI(), serving.say(QUESTION)
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    reasoning, call = reply().output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    items += [reasoning, call, result]
    assert (reasoning.content[0].text, reply().output_text) == ("I need the weather.", ANSWER)


@streams
def test_anthropic(weather, stream):
    anthropic = pytest.importorskip("anthropic")

    def reply():
        if not stream:
            return client.messages.create(**request, max_tokens=1024)
        with client.messages.stream(**request, max_tokens=1024) as events:
            return events.get_final_message()

    client = anthropic.Anthropic(_strict_response_validation=True)
    request = {"model": "any", "messages": serving.say(QUESTION), "tools": [{"name": "weather", "input_schema": CITY}]}
    first = reply()
    thinking, call = first.content
    assert (thinking.thinking, first.stop_reason) == ("I need the weather.", "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    request["messages"] += [{"role": "assistant", "content": first.content}, *serving.say([result])]
    second = reply()
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    prompt_tokens = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**request).input_tokens == prompt_tokens
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="other").messages.count_tokens(**request)


@streams
def test_agents_sdk(loop, weather, stream):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Helper", instructions="Be brief.", tools=[agents.function_tool(weather)])

    async def run():
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    assert loop.run(run()).final_output == ANSWER


@streams
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(loop, weather, provider, stream):
    agent = pytest.importorskip("pydantic_ai").Agent(f"{provider}:any", instructions="Be brief.", tools=[weather])

    async def run():
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    assert loop.run(run()) == ANSWER


@streams
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(weather, options, stream):
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model="any", streaming=stream, **options)
    agent = pytest.importorskip("langchain.agents").create_agent(model, tools=[weather], system_prompt="Be brief.")
    assert agent.invoke({"messages": serving.say(QUESTION)})["messages"][-1].text == ANSWER
