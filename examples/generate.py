"""Streams a language model's answer to a question. `pumice chat` holds a whole conversation."""

import argparse

import transformers

import pumice


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why does pumice float?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"])
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args(arguments)

    model = pumice.from_pretrained(args.model, precision=args.precision, quantize=args.quantize)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    messages = [{"role": "user", "content": args.question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt, max_new_tokens=args.max_tokens, streamer=streamer)


if __name__ == "__main__":
    main()
