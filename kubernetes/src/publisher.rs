//! Writes a ResourceSlice for each server, and the events that tell a pod why it waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Resource, ResourceExt};
use outboard_common::warn_rate_limited;
use serde_json::{Value, json};

use crate::claim::{MEMORY_CAPACITY, is_waiting};
use crate::settings::DRIVER_NAME;

/// It owns the slices, so that Kubernetes deletes them when the chart is uninstalled.
const OWNER_CLASS: &str = "gpu.outboard.org";
/// How often slices are written again, in case someone has changed or deleted them.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);
/// An event's text is limited to 1 KiB.
const MAX_LISTED_RESTRICTIONS: usize = 6;

/// The most devices that Kubernetes allocates to one claim.
const MAX_DEVICES_PER_CLAIM: usize = 32;

/// What all slices have in common.
#[derive(Clone)]
struct SliceTemplate {
    owners: Value,
    /// The devices that precede a server's own.
    padding: Vec<Value>,
    read_at: Instant,
}

/// With `DRAConsumableCapacity`, the scheduler of Kubernetes 1.34 checks a request's Nth device against the capacity of
/// the slice's Nth device. It panics if there is none, and leaves other devices idle if that one is full. These devices
/// always have capacity, and belong to no class.
fn build_padding(minor_version: &str) -> Vec<Value> {
    let count = if minor_version.trim_end_matches('+') == "34" { MAX_DEVICES_PER_CLAIM } else { 0 };
    let capacity = json!({ MEMORY_CAPACITY: { "value": "1Pi" } });
    (0..count).map(|index| json!({ "name": format!("padding-{index}"), "capacity": capacity })).collect()
}

pub struct Publisher {
    client: Client,
    /// The devices of each slice, keyed by server name, or `None` if they are unknown.
    published: BTreeMap<String, Option<Vec<Value>>>,
    /// It is read again at each resync.
    template: Option<SliceTemplate>,
    /// The UID of each waiting claim, with the text of its last event.
    reported: BTreeSet<(Option<String>, String)>,
}

impl Publisher {
    pub fn new(client: Client) -> Self {
        Self { client, published: BTreeMap::new(), template: None, reported: BTreeSet::new() }
    }

    /// Lists the existing slices, so that each is written again or deleted.
    async fn read_cluster_state(&mut self, slices: &Api<ResourceSlice>) -> Result<SliceTemplate> {
        let class = Api::<DeviceClass>::all(self.client.clone()).get(OWNER_CLASS).await;
        let owners = json!([class.with_context(|| format!("cannot read the class {OWNER_CLASS}"))?.owner_ref(&())]);
        let version = self.client.apiserver_version().await.context("cannot read the version of Kubernetes")?;
        let existing = slices.list(&ListParams::default().fields(&format!("spec.driver={DRIVER_NAME}"))).await;
        let existing = existing.context("cannot list the slices")?;
        self.published = existing.into_iter().map(|slice| (slice.spec.pool.name, None)).collect();
        let template = SliceTemplate { owners, padding: build_padding(&version.minor), read_at: Instant::now() };
        Ok(self.template.insert(template).clone())
    }

    /// Makes the slices equal to `devices`, which is keyed by server name.
    pub async fn publish_slices(&mut self, devices: BTreeMap<String, Vec<Value>>) -> Result<()> {
        let slices = Api::<ResourceSlice>::all(self.client.clone());
        let SliceTemplate { owners, padding, .. } =
            match self.template.clone().filter(|template| template.read_at.elapsed() < RESYNC_INTERVAL) {
                Some(template) => template,
                None => self.read_cluster_state(&slices).await?,
            };
        let get_slice_name = |server: &str| format!("{server}.{DRIVER_NAME}");
        // If a request fails, the next resync finds the slice again.
        let removed: Vec<_> = self.published.extract_if(.., |server, _| !devices.contains_key(server)).collect();
        for (server, _) in removed {
            log::info!("withdrawing the devices of {server}");
            slices.delete(&get_slice_name(&server), &DeleteParams::default()).await?;
        }
        for (server, devices) in devices {
            if self.published.get(&server).and_then(Option::as_ref) == Some(&devices) {
                continue;
            }
            // A pool that has one slice is always consistent, so its generation need not change.
            let pool = json!({ "name": server, "generation": 1, "resourceSliceCount": 1 });
            let slice_devices = [&padding[..], &devices[..]].concat();
            let slice = json!({
                "apiVersion": ResourceSlice::api_version(&()),
                "kind": ResourceSlice::kind(&()),
                "metadata": { "name": get_slice_name(&server), "ownerReferences": owners },
                "spec": { "driver": DRIVER_NAME, "allNodes": true, "pool": pool, "devices": slice_devices },
            });
            let parameters = PatchParams::apply(DRIVER_NAME).force();
            let result = slices.patch(&get_slice_name(&server), &parameters, &Patch::Apply(slice)).await;
            result.with_context(|| format!("cannot publish the devices of {server}"))?;
            self.published.insert(server, Some(devices));
        }
        Ok(())
    }

    /// The scheduler reports only that it cannot allocate a claim. This adds an event that names `restrictions`.
    pub fn report_restrictions(&mut self, claims: &[Arc<ResourceClaim>], restrictions: &[String]) {
        let listed = restrictions[..restrictions.len().min(MAX_LISTED_RESTRICTIONS)].join(", ");
        let ellipsis = if restrictions.len() > MAX_LISTED_RESTRICTIONS { ", …" } else { "" };
        let note = format!("Not fully available to Kubernetes: {listed}{ellipsis}");
        let (previous, mut targets) = (std::mem::take(&mut self.reported), Vec::new());
        for claim in claims.iter().filter(|claim| !restrictions.is_empty() && is_waiting(claim)) {
            let key = (claim.uid(), note.clone());
            targets.extend((!previous.contains(&key)).then(|| get_event_target(claim)));
            self.reported.insert(key);
        }
        let recorder = Recorder::new(self.client.clone(), format!("{DRIVER_NAME}/controller").into());
        let (reason, action) = ("GpusWithheld".into(), "Allocating".into());
        let event = Event { type_: EventType::Normal, reason, note: Some(note), action, secondary: None };
        tokio::spawn(async move {
            for target in targets {
                if let Err(error) = recorder.publish(&event, &target).await {
                    warn_rate_limited!("cannot create an event: {error}");
                }
            }
        });
    }
}

/// Returns the pod for which `claim` was created from a template, or else the claim.
fn get_event_target(claim: &ResourceClaim) -> ObjectReference {
    let to_reference = |owner: &OwnerReference| ObjectReference {
        api_version: Some(owner.api_version.clone()),
        kind: Some(owner.kind.clone()),
        name: Some(owner.name.clone()),
        namespace: claim.namespace(),
        uid: Some(owner.uid.clone()),
        ..ObjectReference::default()
    };
    claim.owner_references().first().map_or_else(|| claim.object_ref(&()), to_reference)
}
