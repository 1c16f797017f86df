# The plugin in a MONAI bundle, on the shipped model. It needs the packages fire and pytorch-ignite.
#   python -m monai.bundle run --config_file configs/monai_bundle.yaml --input sample_data/dicom/room --output masks
# Every mask is saved. The verdicts are in each item's pred_accepted and pred_reason, and printed here.
imports:
  - $import medtta
  - $import pathlib
input: sample_data/dicom/room
output: masks
network: $medtta.load_model().network.network
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: medtta.LoadRadiographd, keys: image}
    - {_target_: Resized, keys: image, spatial_size: [256, 256], mode: area}
    - {_target_: ScaleIntensityd, keys: image}
    - {_target_: medtta.AddThresholdGuided, keys: image}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: medtta.Abstaind, keys: pred}
    - _target_: Lambda
      func: "$lambda item: print(item['image'].meta['filename_or_obj'], item['pred_reason'] or 'accepted') or item"
    - {_target_: Invertd, keys: pred, orig_keys: image, transform: "@preprocessing", nearest_interp: false}
    - {_target_: AsDiscreted, keys: pred, argmax: true}
    - {_target_: Transposed, keys: pred, indices: [0, 2, 1]}  # MONAI's PNG writer takes columns first
    - _target_: SaveImaged
      keys: pred
      output_dir: "@output"
      output_ext: .png
      output_postfix: ""
      output_dtype: uint8
      scale: 255
      separate_folder: false
      print_log: false
evaluator:
  _target_: SupervisedEvaluator
  device: $torch.device('cpu')
  val_data_loader:
    _target_: DataLoader
    batch_size: 2
    dataset:
      _target_: Dataset
      data: "$[{'image': path} for path in sorted(pathlib.Path(@input).glob('*.dcm'))]"
      transform: "@preprocessing"
  network: "@network"
  inferer: {_target_: medtta.AdaptiveInferer, method: auto}
  postprocessing: "@postprocessing"
run: $@evaluator.run()
