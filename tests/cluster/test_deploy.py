import yaml

from tests.support.pages import ROOT

RAYS_GROUP = 100  # of user 1000, as whom Ray's images run


def test_each_pod_that_claims_a_volume_can_write_to_it():
    cluster = yaml.safe_load((ROOT / "deploy" / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    pods = [group["template"]["spec"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]
    claiming = [pod for pod in pods if any("persistentVolumeClaim" in volume for volume in pod.get("volumes", ()))]
    assert {pod.get("securityContext", {}).get("fsGroup") for pod in claiming} == {RAYS_GROUP}
