"""Chats with SmolLM2-135M-Instruct, and streams its replies.

The stock model is exported with a static cache, which stays on the GPU. One program takes prompts and single tokens.
"""

import argparse
import sys

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import pumice


class Chat:
    def __init__(self, name, capacity, **options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        length = torch.export.Dim("length", max=capacity - 1)
        exported = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=capacity).export(
            input_ids=torch.tensor([[1, 2, 3]]),
            cache_position=torch.arange(3),
            dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
            strict=True,
        )
        self.program = pumice.compile(exported, **options)
        self.capacity, self.messages, self.cached = capacity, [], []

    def next_token(self, tokens):
        """Feeds only the tokens that the cache does not already hold."""
        same = (a == b for a, b in zip(self.cached, tokens[:-1], strict=False))
        start = [*same, False].index(False)
        logits = self.program(input_ids=torch.tensor([tokens[start:]]), cache_position=torch.arange(start, len(tokens)))
        self.cached = tokens
        return int(logits[0, -1].argmax())

    def reply(self, message, most_tokens):
        """Prints the greedy reply as it comes, and returns it."""
        self.messages.append({"role": "user", "content": message})
        prompt = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)["input_ids"]
        if len(prompt) >= self.capacity:
            sys.exit(f"The conversation has {len(prompt)} tokens and fills the cache. Pass a larger --capacity.")
        streamer, reply = transformers.TextStreamer(self.tokenizer), []
        for _ in range(min(most_tokens, self.capacity - len(prompt))):
            if (token := self.next_token(prompt + reply)) == self.tokenizer.eos_token_id:
                break
            reply.append(token)
            streamer.put(torch.tensor([token]))
        streamer.end()
        self.messages.append({"role": "assistant", "content": self.tokenizer.decode(reply)})
        return self.messages[-1]["content"]


def typed_messages():
    try:
        while True:
            yield input("> " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        return


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", nargs="*", help="your turns; by default, the lines of standard input")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--capacity", type=int, default=2048, help="tokens in the whole conversation")
    parser.add_argument("--max-tokens", type=int, default=256, help="tokens in one reply")
    args = parser.parse_args(arguments)
    if args.capacity < 8:
        parser.error("--capacity must be at least 8")
    chat = Chat(args.model, args.capacity, precision=args.precision, quantize=args.quantize)
    for message in args.messages or filter(str.strip, typed_messages()):
        chat.reply(message, args.max_tokens)


if __name__ == "__main__":
    main()
