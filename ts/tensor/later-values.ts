import { type DownloadHandle, native } from '../native/index.js';
import { Owned } from './ownership.js';
import { bytesOf, type Tensor } from './tensor.js';

/** f64 values on their way to the host. Reading them after some later read takes no second wait for the device. */
export class LaterValues extends Owned {
  readonly #download: DownloadHandle;
  readonly #length: number;

  constructor(values: Tensor) {
    const download = native.startDownload(values.handle);
    super();
    this.#download = download;
    this.#length = values.size;
  }

  /** They can be read once. */
  read(): Float64Array {
    const values = new Float64Array(this.#length);
    native.finishDownload(this.#download, bytesOf(values));
    return values;
  }

  protected override release(): void {
    native.closeDownload(this.#download);
  }
}
