//! EFA's completion statuses.

macro_rules! statuses {
    ($($name:ident = $number:literal, $words:literal;)+) => {
        /// The numbers are EFA's, and reach programs as `prov_errno`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum Status {
            #[default]
            $($name = $number,)+
        }

        impl Status {
            pub fn from_number(number: u64) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)+
                    _ => None,
                }
            }

            pub fn words(self) -> &'static std::ffi::CStr {
                match self {
                    $(Self::$name => $words,)+
                }
            }
        }
    };
}

statuses! {
    Ok = 0, c"success";
    Flushed = 1, c"flushed: the queue pair went away";
    QpInternalError = 2, c"internal error in the local queue pair";
    UnsupportedOp = 3, c"the device does not support this operation";
    InvalidAh = 4, c"invalid address handle";
    InvalidLkey = 5, c"invalid local key: wrong or closed MR, or its range or rights do not cover the buffer";
    LocalBadLength = 6, c"the message is over the device's size limit";
    BadAddress = 7, c"bad remote address: wrong or closed key, or its range or rights do not cover the access";
    RemoteAbort = 8, c"the peer abandoned the transfer";
    BadDestQpn = 9, c"the destination queue pair does not exist: the peer closed or died, or the address is stale";
    Rnr = 10, c"receiver not ready: no receive is posted";
    RemoteBadLength = 11, c"the peer's receive buffer is too small";
    BadResponse = 12, c"the peer's reply was not understood";
    Unresponsive = 13, c"the peer stopped answering";
    UnknownPeer = 14, c"the RDMA target has not inserted this endpoint's address";
    Unreachable = 15, c"the peer never answered: is its host up, its UDP port open, and FI_SOFTEFA_KEY the same there?";
    FeatureMismatch = 18, c"the peer lacks a feature that the operation needs";
}

impl Status {
    pub fn is_ok(self) -> bool {
        self == Self::Ok
    }

    /// Keeps the first failure.
    pub fn note(&mut self, later: Self) {
        if self.is_ok() {
            *self = later;
        }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.words().to_string_lossy())
    }
}
