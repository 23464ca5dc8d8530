import copy
import pickle

from graphdbg.model.graph import Graph
from graphdbg.model.notes import IDLE_OPTIMIZER, ONE_MICRO_BATCH, Note, note_of_old_dump
from graphdbg.model.run import RunBuilder


def test_a_note_reads_as_its_sentence_and_is_known_by_its_code():
    reworded = Note(IDLE_OPTIMIZER.code, "No gradients.")
    run = RunBuilder().build(Graph(()), (), {}, notes=["Plain.", reworded], loss="loss:0")
    assert (run.notes, run.loss) == (("Plain.", "No gradients."), "loss:0")
    assert run.has_note(IDLE_OPTIMIZER)
    assert not run.has_note(ONE_MICRO_BATCH)
    assert copy.deepcopy(reworded).code == pickle.loads(pickle.dumps(reworded)).code


def test_a_sentence_of_an_old_dump_gets_its_code():
    sentence = "The optimizer stepped while none of its weights had a gradient."
    assert note_of_old_dump(sentence).code == IDLE_OPTIMIZER.code
    assert note_of_old_dump("Anything else.") == "Anything else."
