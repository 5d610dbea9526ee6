/** A tensor in the addon's table. */
export type Handle = number & { readonly brand: unique symbol };
/** A collective in flight. */
export type WorkHandle = number & { readonly brand: unique symbol };
export type DTypeName = 'f32' | 'bf16' | 'f16' | 'f64' | 'i32' | 'i64' | 'bool';
export type DeviceName = 'cpu' | 'cuda';
export type Numbers = number[] | Float64Array;
/** A download that is under way. */
export type DownloadHandle = number & { readonly brand: unique symbol };
/** A copy between the CPU and the GPU that is under way. */
export type TransferHandle = number & { readonly brand: unique symbol };
/** The addon's side of a `Tokenizer`. */
export type OpenTokenizer = { readonly brand: unique symbol };
export type NativeGroup = { readonly brand: unique symbol };
export type NativeJob = { readonly brand: unique symbol };
export type NativeShardWriter = { readonly brand: unique symbol };
export type NativeLock = { readonly brand: unique symbol };
export type NativeHeartbeat = { readonly brand: unique symbol };
export type NativeDecoder = { readonly brand: unique symbol };
export type OpenDecompressor = { readonly brand: unique symbol };
export type OpenTable = { readonly brand: unique symbol };
