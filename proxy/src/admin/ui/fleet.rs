//! What the fleet's page shows.

use plumbline_audit::history::{MEASURES, PERIOD, PERIODS, Tallies};
use serde_json::{Value, json};

use crate::admin::status;
use crate::state::App;

/// A refused file is quoted only to the operator.
pub async fn view(app: &App, is_operator: bool) -> Value {
    let (mut status, configured) = (status::status(app).await, app.latest());
    let backends = configured.generation.fleet.all();
    let histories: Vec<_> = backends.iter().map(|it| configured.audit.history(it)).collect();
    for entry in status["backends"].as_array_mut().into_iter().flatten() {
        if let Some(own) = backends.iter().position(|it| entry["name"] == it.name()) {
            entry["link"] = form_urlencoded::Serializer::new(String::new())
                .append_pair("backend", backends[own].name())
                .finish()
                .into();
            entry["rates"] =
                (0..MEASURES.len()).map(|measure| rates(&histories, own, measure)).collect();
        }
    }
    let refused = app.refused_reload.load_full().filter(|_| is_operator);
    json!({
        "status": status,
        "reload_error": refused.as_ref().map(|it| &it.error),
        "hours": (PERIOD * PERIODS as u32).as_secs() / 3600,
        "period_minutes": PERIOD.as_secs() / 60,
    })
}

fn rates(histories: &[Vec<Tallies>], own: usize, measure: usize) -> Value {
    let share = |(bad, all): (u64, u64)| (all > 0).then(|| bad as f64 / all.max(bad) as f64);
    let sum = |is_counted: &dyn Fn(usize) -> bool| {
        let periods =
            histories.iter().enumerate().filter(|(at, _)| is_counted(*at)).flat_map(|it| it.1);
        let (bad, all) =
            periods.fold((0, 0), |sum, it| (sum.0 + it[measure].0, sum.1 + it[measure].1));
        json!({"bad": bad, "all": all.max(bad), "share": share((bad, all))})
    };
    // One scale for all backends, so that their bars can be compared.
    let top = histories.iter().flatten().filter_map(|it| share(it[measure])).fold(0.01, f64::max);
    let bars = histories[own].iter().map(|it| share(it[measure]).map(|share| share / top));
    json!({"name": MEASURES[measure], "own": sum(&|at| at == own), "peers": sum(&|at| at != own), "bars": Vec::from_iter(bars)})
}
