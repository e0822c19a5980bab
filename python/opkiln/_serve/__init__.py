"""``opkiln serve``: a language model behind OpenAI's API."""
