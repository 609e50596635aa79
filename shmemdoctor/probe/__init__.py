"""The probe is the process that runs the user's program, on a virtual GPU or a real one, and examines its launches.

`checking/session.py` starts it with a `Plan`, and follows its events (both are in `protocol.py`). A run goes so:

1. The server (`server.py`) imports torch and the languages once, and forks a supervisor for each task: one program on
   one device.
2. The supervisor (`supervisor.py`) starts the program in a sandbox (`containment.py`), keeps its time, and looks over
   its processes (`census.py`).
3. Each start of the program is a round (`program/rounds.py`). The code says "round" where the manual says "start".
   A program that decides by a value that was never computed gets another round, in which that value is computed.
4. The program's first process gets its GPU (`setup.py`), and runs a script (`program/script.py`), a command, or
   pytest (`suite.py`). The processes that it starts join the round (`program/children.py`).
5. In each of them a recorder (`program/recorder.py`) numbers the launches, and forks an examiner (`examination/`) for
   each new one. The examiner compiles in workers (`system/workers.py`), and sends what it finds as events.
"""
