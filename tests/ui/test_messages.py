import fewshift
from fewshift.ui.messages import describe_decisions


def test_class_without_predictions_is_named_beside_rejections(tiny_run):
    results = fewshift.load(tiny_run.out).record.results
    counts = results.predicted_counts | {"red": 0}
    with_rejections, without = (
        describe_decisions(
            results.model_copy(update={"predicted_counts": counts, "predicted_none": count})
        )
        for count in (9, 0)
    )
    assert "No image got the label red." in with_rejections[-1]
    assert without == []
