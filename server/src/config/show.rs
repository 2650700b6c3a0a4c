//! Converts the value of a setting to JSON, in a form that the setting's parser accepts.

use serde_json::Value;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use tensortier_common::ByteSize;
use tensortier_transport::rdma::Choice;

pub trait Show {
    /// Returns `None` if the setting is not set.
    fn show(&self) -> Option<Value>;
}

macro_rules! show {
    ($($type:ty),+ => |$value:ident| $shown:expr) => {
        $(impl Show for $type {
            fn show(&self) -> Option<Value> {
                let $value = self;
                Some($shown.into())
            }
        })+
    };
}

show!(bool, u8, u16, u32, u64 => |value| *value);
show!(String, SocketAddr, Choice => |value| value.to_string());
show!(PathBuf => |path| path.to_string_lossy());
show!(ByteSize => |size| size.0);
show!(Duration => |time| humantime::format_duration(*time).to_string());
show!(BTreeMap<String, u64> => |sizes| Value::from_iter(sizes.clone()));

impl<T: Show> Show for Option<T> {
    fn show(&self) -> Option<Value> {
        self.as_ref()?.show()
    }
}

impl<T: Show> Show for Vec<T> {
    fn show(&self) -> Option<Value> {
        (!self.is_empty()).then(|| self.iter().filter_map(T::show).collect())
    }
}
