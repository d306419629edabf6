"""The body that each POST route takes."""

from jaxllm.serve.protocols.base import GenerationBody, LookupBody
from jaxllm.serve.protocols.chat import ChatBody
from jaxllm.serve.protocols.completions import CompletionBody
from jaxllm.serve.protocols.messages import MessagesBody
from jaxllm.serve.protocols.responses import ResponsesBody
from jaxllm.serve.protocols.tokens import CountTokensBody, DetokenizeBody, TokenizeBody

GENERATION_ROUTES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
LOOKUP_ROUTES: dict[str, type[LookupBody]] = {
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
