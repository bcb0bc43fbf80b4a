//! Tells the host what tenants are doing, and signs what they have used.

use std::{
    rc::Rc,
    time::{Duration, SystemTime},
};

use anchorite_protocol::{
    TrafficShaping,
    usage::{METER_BINDING, Statement, meter_fingerprint},
};
use anchorite_wire::{
    control::{Accepts, VaultOrder},
    host::Report,
    status::{Activity, Refusals, SHAPED_INTERVAL},
};
use tokio::time::{self, MissedTickBehavior};

use crate::{
    Appliance,
    attest::{self, Asker},
    roster::{ModelUse, Record},
};

pub const STATUS_INTERVAL: Duration = Duration::from_secs(1);

async fn every(period: Duration, mut work: impl AsyncFnMut()) {
    let mut ticks = time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        work().await;
    }
}

/// Reports on fixed clocks, so that the moment of a report says nothing. Never returns.
pub async fn keep_reporting(appliance: Rc<Appliance>) {
    let (usage, mut ticks) = (appliance.setup.timers.usage, 0);
    let state = async |shaped| {
        let mut records = appliance.roster.borrow().records();
        records.retain(|record| is_shaped(record) == shaped);
        state_usage(&appliance, &records, false).await;
    };
    tokio::join!(
        every(STATUS_INTERVAL, async || {
            report_activity(&appliance, ticks == 0);
            ticks = (ticks + 1) % (SHAPED_INTERVAL.as_secs() / STATUS_INTERVAL.as_secs());
        }),
        every(usage, async || state(false).await),
        every(usage.max(SHAPED_INTERVAL), async || state(true).await),
    );
}

/// Signs each account that was ever used, at the end of the boot.
pub async fn close_accounts(appliance: &Appliance) {
    let records = appliance.roster.borrow().records();
    state_usage(appliance, &records, true).await;
}

fn is_shaped(record: &Record) -> bool {
    record.tenant().terms.traffic_shaping != TrafficShaping::None
}

/// A refusal can tell the host that a prompt is longer than a quota of its choice.
fn report_activity(appliance: &Appliance, all_refusals: bool) {
    let take = |record: Rc<Record>| {
        let mut activity = record.activity.get();
        if all_refusals || !is_shaped(&record) {
            record.update(|activity| activity.load.refusals = Refusals::default());
        } else {
            activity.load.refusals = Refusals::default();
        }
        (activity != Activity::default()).then_some((record.id, activity))
    };
    let records = appliance.roster.borrow().records();
    appliance.report(Report::Activity(records.into_iter().filter_map(take).collect()));
}

/// Signs each account that has changed, or with `last` each that was ever used.
async fn state_usage(appliance: &Appliance, records: &[Rc<Record>], last: bool) {
    let uses = records.iter().flat_map(|record| record.models.iter().map(move |it| (record, it)));
    for (record, ModelUse { index, account, .. }) in
        uses.filter(|(_, it)| it.account.used.get().requests > 0)
    {
        let (tenant, model) = (record.tenant(), &appliance.models[*index]);
        let meter = &model.meter;
        if !account.attested.get() {
            let claims =
                attest::claims(appliance, &tenant, &[model], meter_fingerprint(meter.public()));
            // If the hardware fails now, the next round asks again.
            if let Ok(attestation) = appliance
                .attestations
                .attest(METER_BINDING, &claims, Accepts::EVERY_RELEASE, Asker::Supervisor)
                .await
            {
                let report =
                    Report::Meter { meter: meter.public(), tenant: record.id, attestation };
                account
                    .attested
                    .set(appliance.vault.send(VaultOrder::Report(report)).await.is_ok());
            }
        }
        let totals = match tenant.terms.traffic_shaping {
            TrafficShaping::None => account.used.get(),
            TrafficShaping::FixedSize => account.used.get().coarse(),
        };
        if !last && totals == account.stated.get() {
            continue;
        }
        let sequence = account.sequence.get() + 1;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let statement =
            Statement { meter: meter.public(), tenant: record.id, sequence, time, last, totals };
        let _ =
            appliance.vault.send(VaultOrder::Report(Report::Usage(meter.sign(statement)))).await;
        account.sequence.set(sequence);
        account.stated.set(totals);
    }
}
