//! The work that no request waits for.

mod deferred;
mod monitor;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use plumbline_audit::ejection;
use plumbline_audit::reference::Reference;
use tokio::task::{AbortHandle, JoinSet};

use crate::state::App;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// Starts the background tasks, and those that each reload calls for. It never returns.
pub async fn keep_running(tasks: &mut JoinSet<()>, app: &Arc<App>, program: PathBuf) {
    let (auditor, latest) = (Arc::clone(&app.auditor), app.latest_audit());
    tasks.spawn(async move { auditor.run(latest).await });
    tasks.spawn(share_orders(Arc::clone(app)));
    tasks.spawn(deferred::run(Arc::clone(app)));
    let mut watched = HashSet::new();
    let mut running: Option<(Arc<Reference>, AbortHandle)> = None;
    loop {
        let configured = app.latest();
        // A backend's tasks end by themselves once it has left the configuration.
        let ids: HashSet<usize> =
            configured.generation.fleet.all().iter().map(|it| it.id).collect();
        for &id in ids.difference(&watched) {
            tasks.spawn(monitor::run(Arc::clone(app), id));
            tasks.spawn(ejection::run_later_exams(app.latest_audit(), id));
        }
        watched = ids;
        let reference = &configured.audit.reference;
        if let Some((old, task)) = running.take_if(|(old, _)| !Arc::ptr_eq(old, reference)) {
            task.abort();
            old.give_up();
        }
        running.get_or_insert_with(|| {
            let (own, config) = (Arc::clone(reference), Arc::clone(&configured.generation.config));
            let (program, ready) = (program.clone(), a_server_is_up(Arc::clone(app)));
            (
                Arc::clone(reference),
                tasks.spawn(async move { own.keep_up(&config, &program, ready).await }),
            )
        });
        app.replaced(&configured).await;
        while tasks.try_join_next().is_some() {}
    }
}

/// The fleet is read under the orders' lock, so that no reload comes between.
async fn share_orders(app: Arc<App>) {
    let snapshot = || app.orders.lock().snapshot(&app.latest().generation.fleet);
    let take_in = |synced| {
        let (mut orders, latest) = (app.orders.lock(), app.latest());
        orders.take_in(synced, &latest.generation.fleet, |it| ejection::readmit(&latest.audit, it));
    };
    app.orders.file.run(snapshot, take_in).await;
}

/// A server claims its share of the GPU as it starts, and would find the reference's memory missing.
async fn a_server_is_up(app: Arc<App>) {
    while !app.latest().generation.fleet.serving().any(|backend| backend.health().is_up()) {
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
