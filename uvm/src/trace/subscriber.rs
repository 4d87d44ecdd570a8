//! Giving records to a `tracing` subscriber, as events with the same fields.

use std::time::Duration;

use serde_json::Value as Json;
use tracing::{Dispatch, Level, Value, dispatcher};

use super::record::Record;
use super::sink::{Destination, Sink};
use crate::Result;

const TARGET: &str = "uvm::trace";

/// A sink for the calling thread's subscriber, if that wants records.
pub(super) fn open() -> Result<Option<Sink>> {
    let wanted = tracing::event_enabled!(target: TARGET, Level::DEBUG);
    wanted.then(|| Sink::start(dispatcher::get_default(Dispatch::clone))).transpose()
}

impl Destination for Dispatch {
    const PATIENCE: Duration = Duration::from_secs(1);

    fn write(&mut self, record: &Record) {
        let json = serde_json::to_value(record).expect("records are plain data");
        // An event's field names are fixed when it is compiled. Absent ones are left out.
        macro_rules! log {
            ($($name:ident)*) => {
                tracing::debug!(
                    target: TARGET,
                    { $($name = field(&json[stringify!($name)])),* },
                    "{}",
                    json["type"].as_str().unwrap_or_default()
                )
            };
        }
        dispatcher::with_default(self, || {
            log!(
                time runtime request thread name side write address bytes from to device cause
                answer stall duration reason site pc stack window duplicate evicted sample managed
                entries ranges devices eviction path offset stamp records
            );
        });
    }
}

fn field(json: &Json) -> Option<Box<dyn Value + '_>> {
    Some(match json {
        Json::Null => return None,
        Json::Bool(flag) => Box::new(flag),
        Json::Number(number) if number.is_u64() => Box::new(number.as_u64()),
        Json::Number(number) => Box::new(number.as_i64()),
        Json::String(text) => Box::new(text),
        Json::Array(_) | Json::Object(_) => Box::new(tracing::field::display(json)),
    })
}
