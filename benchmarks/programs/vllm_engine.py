"""vLLM offline, with its defaults and a real model. It needs an environment with vLLM."""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompts = ["Hello, my name is", "The capital of France is " * 900] * 8
    outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, logprobs=2))
    for output in outputs:
        print(f"Prompt: {output.prompt[:20]!r}, Generated text: {output.outputs[0].text!r}")
    chat = llm.chat([{"role": "user", "content": "Hi"}])
    print(chat[0].outputs[0].text)
