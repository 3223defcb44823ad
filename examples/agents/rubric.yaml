# An LLM judge's rubric, for reward.judge.rubric. Change the version whenever you edit the file.
version: 1
instructions: The reader is a beginner.
scale: 4
criteria:
  - name: correct
    description: The answer agrees with the reference.
    weight: 3
  - name: clear
    description: Each step follows from the one before it.
  - name: padded
    description: It repeats itself, or says what was not asked.
    weight: -1
