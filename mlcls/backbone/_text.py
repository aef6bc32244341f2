from mlcls.text import in_text_space as in_text_space
