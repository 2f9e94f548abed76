use serde_json::json;

use super::*;

/// `status` is merged into one that has seen generation 2, which the object is at.
fn verdict(api_version: &str, kind: &str, spec: Value, mut status: Value) -> String {
    if let Some(status) = status.as_object_mut() {
        status.entry("observedGeneration").or_insert(2.into());
    }
    let metadata = json!({"generation": 2});
    shown(
        &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec, "status": status}),
    )
}

fn shown(object: &Value) -> String {
    match of(object, true, &Rules::default()) {
        Holds => "ready".into(),
        Failed(reason) => format!("FAILED {reason}"),
        Failing(reason) => format!("FAILING {reason}"),
        finding @ (Troubled(_) | Finding::UnknownStatus(_)) => {
            format!("TROUBLED {}", finding.reason())
        }
        Open(Question::Status) => "unreported".into(),
        finding => finding.reason(),
    }
}

fn with(kind: &str, status: &str, reason: &str) -> Value {
    json!({"conditions": [{"type": kind, "status": status, "reason": reason}]})
}

#[test]
fn a_deployment_is_ready_only_on_its_new_revision() {
    let counts = |all, updated, available| json!({"replicas": all, "updatedReplicas": updated, "availableReplicas": available});
    let mut old_deadline = with("Progressing", "False", "ProgressDeadlineExceeded");
    old_deadline["observedGeneration"] = 1.into();
    for (status, expected) in [
        (counts(3, 3, 3), "ready"),
        (counts(4, 1, 3), "1 of 3 replicas are updated"),
        (counts(4, 3, 3), "1 of 4 replicas are still old"),
        (counts(5, 5, 3), "5 replicas are yet to be scaled down to 3"),
        (counts(3, 3, 2), "2 of 3 replicas are available"),
        (Value::Null, "no controller has seen it yet"),
        (old_deadline, "its status is for generation 1, and it is at generation 2"),
        (
            with("Progressing", "False", "ProgressDeadlineExceeded"),
            "FAILED ProgressDeadlineExceeded",
        ),
    ] {
        assert_eq!(verdict("apps/v1", "Deployment", json!({"replicas": 3}), status), expected);
    }
    assert_eq!(verdict("apps/v1", "Deployment", json!({"replicas": 0}), json!({})), "ready");
}

#[test]
fn a_stateful_set_minds_its_partition_and_its_strategy() {
    let partition = |at| json!({"type": "RollingUpdate", "rollingUpdate": {"partition": at}});
    for (strategy, updated, available, current, expected) in [
        (partition(0), 3, 3, "new", "ready"),
        (partition(0), 3, 3, "old", "the new revision is not the current one yet"),
        (partition(0), 2, 3, "old", "2 of 3 replicas are updated"),
        (partition(0), 3, 2, "new", "2 of 3 replicas are available"),
        (partition(2), 1, 3, "old", "ready"),
        (partition(2), 0, 3, "old", "2 of 3 replicas are updated"),
        (partition(2), 2, 3, "new", "2 of 3 replicas are updated"),
        (partition(2), 3, 3, "new", "ready"),
        (partition(9), 0, 3, "old", "ready"),
        (json!({"type": "OnDelete"}), 3, 3, "old", "ready"),
        (
            json!({"type": "OnDelete"}),
            0,
            3,
            "old",
            "0 of 3 replicas are updated, and with the strategy OnDelete",
        ),
    ] {
        let status = json!({
            "replicas": 3, "readyReplicas": 3, "updatedReplicas": updated, "availableReplicas": available,
            "currentRevision": current, "updateRevision": "new",
        });
        let found = verdict(
            "apps/v1",
            "StatefulSet",
            json!({"replicas": 3, "updateStrategy": strategy}),
            status,
        );
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn each_other_kind_has_its_own_rule() {
    let (none, balancer) = (json!({}), json!({"type": "LoadBalancer"}));
    let address = json!({"loadBalancer": {"ingress": [{"hostname": "a.example.com"}]}});
    let daemons = |updated, available| json!({"desiredNumberScheduled": 2, "updatedNumberScheduled": updated, "numberAvailable": available});
    let larger = json!({"resources": {"requests": {"storage": "2Gi"}}});
    let crd = ("apiextensions.k8s.io/v1", "CustomResourceDefinition");
    let custom = ("example.com/v1", "Deployment");
    for ((api_version, kind), spec, status, expected) in [
        (("apps/v1", "DaemonSet"), &none, daemons(1, 2), "1 of 2 pods are updated"),
        (("apps/v1", "DaemonSet"), &none, daemons(2, 1), "1 of 2 pods are available"),
        (("apps/v1", "DaemonSet"), &none, daemons(2, 2), "ready"),
        (
            ("batch/v1", "Job"),
            &none,
            json!({"active": 1}),
            "not complete: 1 active, 0 succeeded, 0 failed",
        ),
        (("batch/v1", "Job"), &none, with("Complete", "True", ""), "ready"),
        (
            ("batch/v1", "Job"),
            &none,
            with("FailureTarget", "True", "DeadlineExceeded"),
            "FAILED DeadlineExceeded",
        ),
        (("v1", "Pod"), &none, json!({"phase": "Running"}), "no Ready condition yet"),
        (("v1", "Pod"), &none, json!({"phase": "Failed", "reason": "Evicted"}), "FAILED Evicted"),
        (("v1", "PersistentVolumeClaim"), &none, json!({"phase": "Pending"}), "phase is Pending"),
        (("v1", "PersistentVolumeClaim"), &none, json!({"phase": "Bound"}), "ready"),
        (
            ("v1", "PersistentVolumeClaim"),
            &larger,
            json!({"phase": "Bound", "capacity": {"storage": "1Gi"}}),
            "it has 1Gi of 2Gi",
        ),
        (("v1", "Service"), &none, json!({}), "ready"),
        (("v1", "Service"), &balancer, json!({}), "its load balancer has no address yet"),
        (("v1", "Service"), &balancer, address, "ready"),
        (("v1", "ConfigMap"), &none, Value::Null, "ready"),
        (crd, &none, with("Established", "True", ""), "ready"),
        (crd, &none, with("NamesAccepted", "False", "KindConflict"), "FAILED KindConflict"),
        (custom, &none, Value::Null, "unreported"),
        (custom, &none, json!({"observedGeneration": "5f7c9d", "phase": "Healthy"}), "ready"),
        (
            custom,
            &none,
            json!({"observedGeneration": "1"}),
            "its status is for generation 1, and it is at generation 2",
        ),
        (custom, &none, with("Ready", "Unknown", "Issuing"), "Ready is Unknown (Issuing)"),
        (custom, &none, with("Reconciling", "True", "New"), "Reconciling is True (New)"),
        (custom, &none, with("Stalled", "True", "BadSpec"), "FAILED Stalled is True (BadSpec)"),
    ] {
        assert_eq!(verdict(api_version, kind, spec.clone(), status), expected, "{kind}");
    }
}

#[test]
fn a_condition_of_an_earlier_generation_neither_passes_nor_fails() {
    for kind in ["Ready", "Stalled"] {
        let mut status = with(kind, "True", "");
        status["conditions"][0]["observedGeneration"] = 1.into();
        let found = verdict("example.com/v1", "Widget", json!({}), status);
        assert!(found.contains("generation"), "{found}");
    }
}

#[test]
fn any_condition_can_tell_that_a_status_is_old() {
    for (observed, expected) in [(1, "its status is for generation 1"), (2, "ready")] {
        let status = json!({"observedGeneration": null, "conditions": [
            {"type": "Programmed", "status": "True", "observedGeneration": observed},
            {"type": "Accepted", "status": "True", "observedGeneration": 1},
        ]});
        let found = verdict("example.com/v1", "Gateway", json!({}), status);
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn only_a_job_is_ready_while_it_is_being_deleted() {
    let object = |api_version, kind, condition| {
        let mut status = with(condition, "True", "");
        status["phase"] = "Running".into();
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"deletionTimestamp": "now"}, "status": status})
    };
    assert_eq!(shown(&object("v1", "Pod", "Ready")), "it is being deleted");
    assert_eq!(shown(&object("batch/v1", "Job", "Complete")), "ready");
}

#[test]
fn a_custom_resource_needs_a_good_sign_and_no_other() {
    let conditions = |entries: &[(&str, &str, &str)]| {
        let entries = entries.iter().map(
            |(kind, status, reason)| json!({"type": kind, "status": status, "reason": reason}),
        );
        json!({"conditions": Vec::from_iter(entries)})
    };
    let ready = ("Ready", "True", "");
    for (status, expected) in [
        (json!({"phase": "Running"}), "ready"),
        (json!({"phase": "Provisioning"}), "status.phase is Provisioning"),
        (
            json!({"phase": "Failed", "message": "no disk"}),
            "TROUBLED status.phase is Failed (no disk)",
        ),
        (
            json!({"state": "Ready", "shards": [{"state": "Down"}]}),
            "status.shards[0].state is Down",
        ),
        (json!({"state": "Ready", "history": [{"state": "Failed"}]}), "ready"),
        (json!({"phase": "PartiallyFailed"}), "TROUBLED status.phase is PartiallyFailed"),
        (conditions(&[("Created", "True", ""), ("Issued", "False", "")]), "Issued is False"),
        (
            conditions(&[ready, ("ResolvedRefs", "False", "RefNotPermitted")]),
            "ResolvedRefs is False (RefNotPermitted)",
        ),
        (conditions(&[ready, ("ContinuousArchiving", "True", "ArchivingSuccess")]), "ready"),
        (json!({"replicas": 2, "updatedReadyReplicas": 2}), "ready"),
        (json!({"state": "Name already exists"}), "TROUBLED status.state is Name already exists"),
        (
            json!({"streamStatus": "stopped", "conditions": [{"type": "Ready", "status": "True"}]}),
            "ready",
        ),
        (conditions(&[ready, ("Progressing", "Unknown", "")]), "Progressing is Unknown"),
        (conditions(&[("initializing", "True", ""), ("ready", "True", "")]), "ready"),
        (conditions(&[ready, ("LastBackupSucceeded", "False", "BackupFailed")]), "ready"),
        (conditions(&[ready, ("Updated", "False", "")]), "Updated is False"),
        (json!({"scale": {"statusReplicas": "1/2"}}), "status.scale.statusReplicas is 1 of 2"),
        (
            json!({"sets": [{"replicas": 2, "readyReplicas": 2, "updatedReplicas": 1}]}),
            "status.sets[0].updatedReplicas is 1 of 2",
        ),
        (json!({"healthy": false}), "status.healthy is false"),
        (json!({"members": 3, "readyMembers": 2}), "status.readyMembers is 2 of 3"),
        (json!({"replicas": 2}), "0 of 2 replicas are available"),
        (json!({"errorMessage": "no such zone"}), "TROUBLED status.errorMessage is no such zone"),
        (conditions(&[ready, ("Active", "False", "ScalerNotActive")]), "ready"),
        (
            conditions(&[ready, ("Synced", "False", "ReconcileError")]),
            "TROUBLED Synced is False (ReconcileError)",
        ),
        (conditions(&[ready, ("Upgrading", "True", "")]), "Upgrading is True"),
        (conditions(&[ready, ("Progressing", "True", "NewSetAvailable")]), "ready"),
        (conditions(&[("Ready", "False", "NotReady")]), "Ready is False (NotReady)"),
        (
            conditions(&[("Degraded", "True", ""), ("Repairing", "True", "")]),
            "Degraded is True; Repairing is True",
        ),
        (
            conditions(&[("Accepted", "True", ""), ("Programmed", "False", "Invalid")]),
            "TROUBLED Programmed is False (Invalid)",
        ),
        (
            json!({"parents": [conditions(&[("Accepted", "True", ""), ("ResolvedRefs", "False", "BackendNotFound")])]}),
            "TROUBLED ResolvedRefs is False (BackendNotFound) in status.parents[0]",
        ),
    ] {
        assert_eq!(
            verdict("example.com/v1", "Widget", json!({}), status.clone()),
            expected,
            "{status}"
        );
    }
    let mut idle = conditions(&[("Available", "False", "")]);
    idle["replicas"] = 0.into();
    for (replicas, expected) in [(0, "ready"), (1, "Available is False")] {
        assert_eq!(
            verdict("example.com/v1", "Widget", json!({"replicas": replicas}), idle.clone()),
            expected
        );
    }
    let running =
        verdict("example.com/v1", "NightlyBackup", json!({}), json!({"phase": "Running"}));
    assert_eq!(running, "status.phase is Running");
}

#[test]
fn a_status_without_signs_never_passes_and_shows_no_secret() {
    let found = verdict(
        "example.com/v1",
        "Widget",
        json!({}),
        json!({"token": "hunter", "dsn": "a://b:hunter@c", "colour": "teal"}),
    );
    assert!(
        found.starts_with("TROUBLED")
            && found.contains("status.token")
            && found.contains("status.colour is \"teal\"")
            && !found.contains("hunter"),
        "{found}"
    );
}

#[test]
fn nested_conditions_tell_that_a_status_is_old() {
    let parent = |at| json!({"conditions": [{"type": "Accepted", "status": "True", "observedGeneration": at}]});
    for (second, expected) in [(1, "its status is for generation 1"), (2, "ready")] {
        let status = json!({"observedGeneration": null, "parents": [parent(2), parent(second)]});
        let found = verdict("example.com/v1", "Route", json!({}), status);
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn a_missed_deadline_is_final_at_once_only_if_it_followed_the_last_change() {
    for (changed_at, expected) in
        [("10:00:00", "FAILED"), ("10:10:00", "FAILING"), ("10:12:00", "FAILING")]
    {
        let mut status = with("Progressing", "False", "ProgressDeadlineExceeded");
        status["conditions"][0]["lastUpdateTime"] = "2026-01-01T10:10:00Z".into();
        status["observedGeneration"] = 1.into();
        let writes = json!([{"time": format!("2026-01-01T{changed_at}Z")}, {"time": "2026-01-01T11:00:00Z", "subresource": "status"}]);
        let object = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"managedFields": writes}, "status": status});
        assert!(shown(&object).starts_with(expected), "{changed_at}");
    }
}
