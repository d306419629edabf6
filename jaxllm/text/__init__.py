"""Between strings and token ids: tokenizers, chat templates, streamed text, tool calls and JSON grammars."""
